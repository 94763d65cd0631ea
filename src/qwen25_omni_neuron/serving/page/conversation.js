// The turns so far, and the reply that is arriving.

import { complete } from "./api.js";
import { contentOf } from "./files.js";
import { Player } from "./player.js";
import { ReplyTurn, removeTurns, userTurn } from "./view.js";
import { plainError, plainWarning } from "./wording.js";

// No other tab can reuse, and so guess at, what this one leaves in the server's cache.
const TAB = crypto.getRandomValues(new Uint32Array(4)).join("-");

export class Conversation {
  player = new Player();
  #turns = []; // the user's have `message`, `node` and, once read, `content`; the model's have `reply`
  #running; // the reply that is arriving or being spoken, and the `control` that aborts it
  #log;

  constructor(log) {
    this.#log = log;
  }

  get busy() {
    return Boolean(this.#running);
  }

  /** The turns that have text, each as `role` and `text`. */
  get transcript() {
    return this.#turns
      .map(({ message, reply }) => ({ role: reply ? "assistant" : "user", text: (reply ?? message).text }))
      .filter(({ text }) => text.trim());
  }

  /** Takes over the text of a live conversation's turns, up to its last reply. They are in the log already. */
  adopt(turns) {
    const worded = turns.filter(({ view }) => view.text.trim());
    for (const { role, view } of worded.slice(0, worded.findLastIndex(({ role }) => role === "assistant") + 1)) {
      const message = { text: view.text, files: [] };
      this.#turns.push(role === "user" ? { message, node: view.node } : { reply: view });
    }
  }

  /**
   * Adds a message, and gets one reply to it and to any before it that have none.
   * If that fails before any text, it throws, and the caller should `takeBack` the messages.
   */
  async ask(message, voice) {
    this.stop();
    const [node, reply, control] = [userTurn(message), new ReplyTurn(), new AbortController()];
    const asked = [...this.#turns, { message, node }];
    this.#turns = [...asked, { reply }];
    this.#running = { reply, control };
    this.#log.append(node, reply.node);
    node.scrollIntoView();
    try {
      await this.#stream(asked, voice, reply, control.signal);
      reply.finish();
      if (!reply.text.trim()) reply.remark("note", "The model gave an empty reply");
      await this.player.ended;
      if (!control.signal.aborted) this.#running = null;
    } catch (error) {
      if (control.signal.aborted) return;
      if (!this.#cutShort("warning", `Interrupted. ${error.message}`)) throw plainError(error, asked);
    }
  }

  stop() {
    if (this.#running) this.#cutShort("note", "Stopped");
  }

  /** Removes the messages that have no reply, and returns them. */
  takeBack() {
    const unanswered = this.#turns.splice(this.#turns.findLastIndex((turn) => turn.reply) + 1);
    removeTurns(...unanswered.map((turn) => turn.node));
    return unanswered.map((turn) => turn.message);
  }

  clear() {
    this.#turns = [];
    removeTurns(...this.#log.children);
  }

  /** Ends the running reply, and tells whether it stays. It does, with the remark, if it has any text. */
  #cutShort(className, remark) {
    const { reply, control } = this.#running;
    this.#running = null;
    control.abort();
    this.player.stop();
    if (!reply.text.trim()) {
      removeTurns(this.#turns.pop().reply.node);
      return false;
    }
    reply.finish();
    reply.remark(className, remark);
    return true;
  }

  async #stream(asked, voice, reply, signal) {
    const messages = await Promise.all(asked.map(chatMessage));
    const request = { messages, stream: true, prompt_cache_key: TAB };
    if (voice) Object.assign(request, { modalities: ["text", "audio"], audio: { voice, format: "pcm16" } });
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
      for (const warning of warnings) reply.remark("warning", plainWarning(warning, asked));
    }
  }
}

async function chatMessage(turn) {
  if (turn.reply) return { role: "assistant", content: turn.reply.text };
  turn.content ??= contentOf(turn.message); // read once, since a file may later change on disk
  return { role: "user", content: await turn.content };
}
