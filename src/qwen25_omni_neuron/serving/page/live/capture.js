// The open microphone of a live conversation.

import { openDevice } from "../devices.js";

const SETTINGS = { echoCancellation: true, noiseSuppression: true, autoGainControl: true };

export class Capture {
  #context;
  #source; // kept, or a browser may collect it
  #node;
  #start; // when the first piece began, on the context's clock

  /** Opens the microphone until `signal` aborts. `onLost` gets an error if the microphone goes away. */
  static async open(context, signal, onLost) {
    const stream = await openDevice("microphone", { audio: SETTINGS }, signal, onLost);
    await context.audioWorklet.addModule(new URL("capture.worklet.js", import.meta.url));
    signal.throwIfAborted();
    return new Capture(context, stream);
  }

  constructor(context, stream) {
    this.#context = context;
    const mono = { numberOfOutputs: 0, channelCount: 1, channelCountMode: "explicit" };
    this.#node = new AudioWorkletNode(context, "capture", mono);
    this.#source = new MediaStreamAudioSourceNode(context, { mediaStream: stream });
    this.#source.connect(this.#node);
  }

  /** Passes on each piece of sound, as base64, and its length in seconds. */
  listen(onPiece) {
    this.#node.port.onmessage = ({ data: { piece, endTime } }) => {
      const seconds = piece.length / this.#context.sampleRate;
      this.#start ??= endTime - seconds;
      onPiece(btoa(String.fromCharCode(...new Uint8Array(piece.buffer))), seconds);
    };
  }

  /** When the sound at `ms` into the stream was captured, in seconds on the context's clock. */
  timeOf(ms) {
    return this.#start + ms / 1000;
  }
}
