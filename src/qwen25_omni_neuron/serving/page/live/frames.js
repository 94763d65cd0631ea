// Sends the camera's frames, and shows in each turn those that the model has.

import { bytesOf } from "../files.js";

const GAP_SECONDS = 0.5;

export class Frames {
  #held = new Map(); // by id, each frame's `file`, and its `turn` once it has one
  #unanswered; // the id of the frame that the server has yet to take
  #seconds = 0; // of sound since the last frame
  #count = 0;
  #camera;
  #send;

  constructor(camera, send) {
    this.#camera = camera;
    this.#send = send;
  }

  has(id) {
    return this.#held.has(id);
  }

  /** The microphone is the clock, since a browser slows the timers of a tab that is behind a shared window. */
  onSound(seconds) {
    this.#seconds += seconds;
    if (this.#seconds < GAP_SECONDS) return;
    this.#seconds %= GAP_SECONDS;
    const part = !this.#unanswered && this.#camera.frame(); // on a slow connection, the sound goes first
    if (!part) return;
    const id = (this.#unanswered = `frame_${++this.#count}`);
    this.#held.set(id, { file: new File([bytesOf(part.image_url.split(",")[1])], "Camera", { type: "image/jpeg" }) });
    this.#send("conversation.item.create", { event_id: id, item: { id, type: "message", role: "user", content: [part] } });
  }

  onAdded(id) {
    if (id === this.#unanswered) this.#unanswered = null;
  }

  /** The server deletes the frames that it does not use, so a turn has those that are left at its commit. */
  onCommitted(turn) {
    const frames = [...this.#held].filter(([id, frame]) => id !== this.#unanswered && !frame.turn);
    for (const [, frame] of frames) frame.turn = turn;
    turn?.addFrames(frames.map(([, { file }]) => file));
  }

  /** It is for a frame that was refused too. A turn loses its frame only if `forgets`. */
  onDeleted(id, forgets) {
    const { file, turn } = this.#held.get(id) ?? {};
    this.onAdded(id);
    this.#held.delete(id);
    if (forgets) turn?.forgetFrame(file);
  }
}
