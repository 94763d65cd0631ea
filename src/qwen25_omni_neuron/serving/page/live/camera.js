// The shared camera: its preview, and small frames of it.

import { openDevice } from "../devices.js";
import { element } from "../dom.js";

const LONG_SIDE = 336; // a token covers 28 by 28 pixels, so a 4:3 frame takes 108

/** Draws a picture or a video's frame of the given size on a canvas whose longer side is `longSide`. */
export function scaledCopy(source, fullWidth, fullHeight, longSide) {
  const scale = longSide / Math.max(fullWidth, fullHeight);
  const [width, height] = [fullWidth, fullHeight].map((side) => Math.round(side * scale));
  const canvas = element("canvas", { width, height });
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height); // JPEG would make what is transparent black
  context.drawImage(source, 0, 0, width, height);
  return canvas;
}

export class Camera {
  #button;
  #preview;
  #control; // set while the camera is on, or is being opened

  constructor(button, preview, onError) {
    this.#button = button;
    this.#preview = preview;
    button.onclick = () => (this.#control ? this.stop() : this.#start(onError));
  }

  stop() {
    this.#control?.abort();
    this.#control = null;
    this.#show(null);
  }

  /** A canvas with what the camera sees now, or null if it is off. */
  frame() {
    const { videoWidth, videoHeight, readyState } = this.#preview;
    if (!this.#control || readyState < HTMLMediaElement.HAVE_CURRENT_DATA) return null;
    return scaledCopy(this.#preview, videoWidth, videoHeight, LONG_SIDE);
  }

  async #start(onError) {
    const { signal } = (this.#control = new AbortController());
    const fail = (error) => {
      if (signal.aborted) return;
      this.stop();
      onError(error);
    };
    await openDevice("camera", { video: true }, signal, fail).then((stream) => this.#show(stream), fail);
  }

  #show(stream) {
    this.#preview.srcObject = stream;
    this.#preview.hidden = !stream;
    this.#button.ariaPressed = String(Boolean(stream));
  }
}
