// Plays pcm16 chunks back to back.

import { bytesOf } from "./files.js";

export const RATE = 24000;

export class Player {
  #context;
  #leadSeconds;
  #sources = new Map(); // each with the time at which it starts
  #nextFrame = 0; // in whole frames, so that rounding never opens a gap
  #ended = Promise.resolve();

  /** Sound starts `leadSeconds` late, which absorbs uneven arrival. */
  constructor(leadSeconds = 0.15) {
    this.#leadSeconds = leadSeconds;
  }

  get context() {
    return this.#context;
  }

  /** Call it from a click or a key press: browsers start sound only then. */
  wake() {
    // At the speech's own rate no chunk is resampled alone, which would click at the joins.
    this.#context ??= new AudioContext({ sampleRate: RATE });
    this.#context.resume();
  }

  /** Schedules a chunk, and returns its `start` on the context's clock and its length in `seconds`. */
  play(base64) {
    const samples = decode(base64);
    const buffer = new AudioBuffer({ length: samples.length, sampleRate: RATE });
    buffer.copyToChannel(samples, 0);
    const source = new AudioBufferSourceNode(this.#context, { buffer });
    source.connect(this.#context.destination);
    const now = this.#context.currentTime;
    if (this.#nextFrame <= now * RATE) this.#nextFrame = Math.ceil((now + this.#leadSeconds) * RATE);
    const start = this.#nextFrame / RATE;
    source.start(start);
    this.#nextFrame += samples.length;
    this.#sources.set(source, start);
    this.#ended = new Promise((resolve) => (source.onended = resolve)).then(() => this.#sources.delete(source));
    return { start, seconds: buffer.duration };
  }

  /** Settles once all that is scheduled has been played or stopped. */
  get ended() {
    return this.#ended;
  }

  /** Returns the seconds of sound that were left unplayed. */
  stop() {
    let unplayed = 0;
    for (const [source, start] of this.#sources) {
      const played = Math.max(0, this.#context.currentTime - start);
      unplayed += Math.max(0, source.buffer.duration - played);
      source.stop();
      source.onended(); // a suspended context would never say so
    }
    this.#nextFrame = 0;
    return unplayed;
  }
}

function decode(base64) {
  return Float32Array.from(new Int16Array(bytesOf(base64).buffer), (sample) => sample / 32768);
}
