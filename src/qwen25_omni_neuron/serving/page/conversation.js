// The turns so far, and the reply that is arriving.

import { complete } from "./api.js";
import { contentOf } from "./draft.js";
import { Player } from "./player.js";
import { ReplyTurn, removeTurns, userTurn } from "./view.js";

export class Conversation {
  player = new Player();
  #messages = [];
  #control;
  #log;

  constructor(log) {
    this.#log = log;
  }

  /** Tells whether the message became a turn. One that fails, or is stopped before any text, leaves no trace. */
  async ask(message, voice) {
    const { signal } = (this.#control = new AbortController());
    const [asked, reply] = [userTurn(message), new ReplyTurn()];
    this.#log.append(asked, reply.node);
    asked.scrollIntoView();
    let turn;
    try {
      turn = { role: "user", content: await contentOf(message) };
      await this.#stream([...this.#messages, turn], voice, reply, signal);
      reply.node.ariaBusy = "false";
      await this.player.ended;
    } catch (error) {
      const stopped = signal.aborted;
      this.stop();
      reply.node.ariaBusy = "false";
      if (!stopped || !reply.text) {
        removeTurns(asked, reply.node);
        if (stopped) return false;
        throw error;
      }
    }
    if (signal.aborted) reply.remark("note", "Stopped");
    this.#messages.push(turn, { role: "assistant", content: reply.text });
    return true;
  }

  stop() {
    this.#control?.abort();
    this.player.stop();
  }

  clear() {
    this.#messages = [];
    removeTurns(...this.#log.children);
  }

  async #stream(messages, voice, reply, signal) {
    const request = { messages, stream: true };
    if (voice) Object.assign(request, { modalities: ["text", "audio"], audio: { voice, format: "pcm16" } });
    if (messages.some(hasVideo)) request.use_audio_in_video = true;
    const sent = performance.now();
    let heard = false;
    for await (const { choices, warnings = [] } of complete(request, signal)) {
      const [{ delta, finish_reason }] = choices;
      reply.write(delta.content ?? delta.audio?.transcript ?? "");
      if (delta.audio?.data) {
        if (!heard) reply.remark("note", `First audio after ${((performance.now() - sent) / 1000).toFixed(2)} s`);
        heard = true;
        this.player.play(delta.audio.data);
      }
      if (finish_reason === "length") reply.remark("note", "Cut short at a length limit");
      for (const warning of warnings) reply.remark("warning", warning);
    }
  }
}

function hasVideo({ role, content }) {
  return role === "user" && content.some((part) => part.type === "video_url");
}
