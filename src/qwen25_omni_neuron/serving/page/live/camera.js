// The shared camera or screen: its preview, and frames of it.

import { openDevice } from "../devices.js";
import { element } from "../dom.js";

// A camera's frames are small, so that replies come soon. A screen's text needs more.
const SOURCES = { camera: { longSide: 392, detail: "auto" }, screen: { longSide: 1024, detail: "high" } };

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
  #buttons;
  #preview;
  #source; // the name of the one that is on, or is being opened
  #control;

  /** `buttons` has one for each source. */
  constructor(buttons, preview, onError) {
    this.#buttons = buttons;
    this.#preview = preview;
    buttons.screen.hidden = !navigator.mediaDevices?.getDisplayMedia; // as on a phone
    for (const [name, button] of Object.entries(buttons)) {
      button.onclick = () => (this.#source === name ? this.stop() : this.#start(name, onError));
    }
  }

  stop() {
    this.#control?.abort();
    this.#source = null;
    this.#show(null);
  }

  /** What it sees now as a part of an item, or null if it is off. */
  frame() {
    const { videoWidth, videoHeight, readyState } = this.#preview;
    if (!this.#source || readyState < HTMLMediaElement.HAVE_CURRENT_DATA) return null;
    const { longSide, detail } = SOURCES[this.#source];
    const image_url = scaledCopy(this.#preview, videoWidth, videoHeight, longSide).toDataURL("image/jpeg", 0.8);
    return { type: "input_image", image_url, detail };
  }

  async #start(name, onError) {
    this.stop();
    this.#source = name;
    const { signal } = (this.#control = new AbortController());
    const fail = (error) => {
      if (signal.aborted) return;
      this.stop();
      onError(error);
    };
    const onLost = name === "screen" ? () => this.stop() : fail; // the browser has its own button for that
    await openDevice(name, { video: true }, signal, onLost).then((stream) => this.#show(stream), fail);
  }

  #show(stream) {
    Object.assign(this.#preview, { srcObject: stream, hidden: !stream, ariaLabel: `Your ${this.#source ?? "camera"}` });
    for (const [name, button] of Object.entries(this.#buttons)) button.ariaPressed = String(name === this.#source);
  }
}
