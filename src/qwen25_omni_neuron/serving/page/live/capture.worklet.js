// Runs on the audio thread, and cuts the microphone's sound into pcm16 pieces.

const PIECE_FRAMES = 768; // 32 ms at 24 kHz, which is one step of the server's voice detector
const SILENCE = new Float32Array(128);

class Capture extends AudioWorkletProcessor {
  #piece = new Int16Array(PIECE_FRAMES);
  #filled = 0;

  // An input with no sound has no channel. It counts as silence, so that the stream keeps time.
  process([[samples = SILENCE]]) {
    for (const sample of samples) {
      this.#piece[this.#filled++] = Math.max(-1, Math.min(1, sample)) * 32767;
      if (this.#filled < PIECE_FRAMES) continue;
      this.port.postMessage({ piece: this.#piece, endTime: currentTime + samples.length / sampleRate });
      this.#filled = 0;
    }
    return true;
  }
}

registerProcessor("capture", Capture);
