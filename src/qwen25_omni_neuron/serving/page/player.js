// Plays pcm16 chunks back to back.

const RATE = 24000;
const LEAD_SECONDS = 0.15; // absorbs uneven arrival

export class Player {
  #context;
  #sources = new Set();
  #nextFrame = 0; // in whole frames, so that rounding never opens a gap
  #ended = Promise.resolve();

  /** Call it from a click or a key press: browsers start sound only then. */
  wake() {
    // At the speech's own rate no chunk is resampled alone, which would click at the joins.
    this.#context ??= new AudioContext({ sampleRate: RATE });
    this.#context.resume();
  }

  play(base64) {
    const samples = decode(base64);
    const buffer = new AudioBuffer({ length: samples.length, sampleRate: RATE });
    buffer.copyToChannel(samples, 0);
    const source = new AudioBufferSourceNode(this.#context, { buffer });
    source.connect(this.#context.destination);
    const now = this.#context.currentTime;
    if (this.#nextFrame <= now * RATE) this.#nextFrame = Math.ceil((now + LEAD_SECONDS) * RATE);
    source.start(this.#nextFrame / RATE);
    this.#nextFrame += samples.length;
    this.#sources.add(source);
    this.#ended = new Promise((resolve) => (source.onended = resolve)).then(() => this.#sources.delete(source));
  }

  /** Settles once all that is scheduled has been played or stopped. */
  get ended() {
    return this.#ended;
  }

  stop() {
    for (const source of this.#sources) {
      source.stop();
      source.onended(); // a suspended context would never say so
    }
    this.#nextFrame = 0;
  }
}

function decode(base64) {
  const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
  return Float32Array.from(new Int16Array(bytes.buffer), (sample) => sample / 32768);
}
