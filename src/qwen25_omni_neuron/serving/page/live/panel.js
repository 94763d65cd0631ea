// The controls that stand in for the message box during a live conversation.

import { $ } from "../dom.js";
import { clearNews } from "../notices.js";
import { Call } from "./call.js";
import { Camera } from "./camera.js";

const STATES = {
  connecting: "Connecting…",
  listening: "Listening",
  hearing: "You are speaking",
  thinking: "Thinking…",
  speaking: "The model is speaking",
  writing: "The model is writing",
  unanswered: "Waiting for the server…",
};

export class LivePanel {
  #call;
  #camera;
  #history;
  #showError;
  #state;
  #serverAnswers = true;

  constructor(history, showError) {
    this.#history = history;
    this.#showError = showError;
    this.#camera = new Camera({ camera: $("camera"), screen: $("screen") }, $("preview"), showError);
    $("end").onclick = () => this.end();
  }

  get open() {
    return Boolean(this.#call);
  }

  start(voice) {
    this.#call = new Call({
      history: this.#history,
      camera: this.#camera,
      onState: (state) => this.#showState(state),
      onError: (error) => {
        if (this.#state === "thinking") this.#showState("listening"); // the turn may have been refused
        this.#showError(error);
      },
      onLost: (error) => {
        this.end();
        this.#showError(error);
      },
    });
    this.#show();
    this.#call.start(voice);
  }

  end() {
    if (!this.#call) return;
    this.#call.end();
    this.#camera.stop();
    this.#call = null;
    clearNews();
    this.#show();
  }

  showWhetherServerAnswers(answers) {
    this.#serverAnswers = answers;
    this.#drawState();
  }

  #show() {
    $("call").hidden = !this.open;
    $("composer").hidden = $("voice").disabled = this.open;
    $(this.open ? "end" : "live").focus();
  }

  #showState(state) {
    if (state === "hearing") this.#showError(null); // it was about an earlier turn
    this.#state = state;
    this.#drawState();
  }

  #drawState() {
    const state = this.#serverAnswers ? this.#state : "unanswered";
    if (!state || state === $("state").className) return;
    $("state").className = state;
    $("state").textContent = STATES[state];
  }
}
