// The controls that stand in for the message box during a live conversation.

import { $ } from "../dom.js";
import { Call } from "./call.js";
import { Camera } from "./camera.js";

const STATES = {
  connecting: "Connecting…",
  listening: "Listening",
  hearing: "You are speaking",
  thinking: "Thinking…",
  speaking: "The model is speaking",
  writing: "The model is writing",
};

export class LivePanel {
  #call;
  #camera;
  #conversation;
  #showError;

  constructor(conversation, showError) {
    this.#conversation = conversation;
    this.#showError = showError;
    this.#camera = new Camera($("camera"), $("preview"), showError);
    $("end").onclick = () => this.end();
  }

  get open() {
    return Boolean(this.#call);
  }

  start(voice) {
    this.#call = new Call({
      log: $("log"),
      camera: this.#camera,
      onState: (state) => this.#showState(state),
      onError: (error) => {
        if ($("state").className === "thinking") this.#showState("listening"); // the turn may have been refused
        this.#showError(error);
      },
      onLost: (error) => {
        this.end();
        this.#showError(error);
      },
    });
    this.#show();
    this.#call.start(voice, this.#conversation.transcript);
  }

  end() {
    if (!this.#call) return;
    this.#call.end();
    this.#camera.stop();
    this.#conversation.adopt(this.#call.turns);
    this.#call = null;
    this.#show();
  }

  #show() {
    $("call").hidden = !this.open;
    $("composer").hidden = $("voice").disabled = this.open;
    $(this.open ? "end" : "live").focus();
  }

  #showState(state) {
    if (state === $("state").className) return;
    if (state === "hearing") this.#showError(null); // it was about an earlier turn
    $("state").className = state;
    $("state").textContent = STATES[state];
  }
}
