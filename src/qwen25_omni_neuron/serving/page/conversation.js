// Sends typed messages, and takes in the reply.

import { complete, fits, isTooMuch } from "./api.js";
import { randomId } from "./dom.js";
import { Player } from "./player.js";
import { ReplyTurn, UserTurn } from "./turns.js";
import { filesOf, plainError, plainWarning } from "./wording.js";

// No other tab can reuse, and so guess at, what this one leaves in the server's cache.
const TAB = randomId();

export class Conversation {
  player = new Player();
  #running; // the `reply` that is arriving or being spoken, and the `control` that aborts it
  #history;

  constructor(history) {
    this.#history = history;
  }

  get busy() {
    return Boolean(this.#running);
  }

  /**
   * Adds a message, and gets one reply to it and to any before it that have none.
   * With `makeRoom`, the oldest turns are forgotten until it fits.
   * If that fails before any text, it throws, and the caller should `takeBack` the messages.
   */
  async ask(message, voice, makeRoom) {
    this.stop();
    const { node } = this.#history.add(new UserTurn(message));
    const asked = this.#history.unanswered;
    const [reply, control] = [this.#history.add(new ReplyTurn()), new AbortController()];
    this.#running = { reply, control };
    node.scrollIntoView();
    try {
      await this.#answer(asked, voice, makeRoom);
      reply.finish();
      if (!reply.text.trim()) reply.remark("note", "The model gave an empty reply");
      await this.player.ended;
      if (!control.signal.aborted) this.#running = null;
    } catch (error) {
      if (control.signal.aborted) return;
      if (!this.#cutShort("warning", `Interrupted. ${error.message}`)) throw error;
    }
  }

  stop() {
    if (this.#running) this.#cutShort("note", "Stopped");
  }

  /** Removes the messages that have no reply, and returns them. */
  takeBack() {
    const { unanswered } = this.#history;
    this.#history.remove(...unanswered);
    return unanswered;
  }

  /** Ends the running reply, and tells whether it stays. It does, with the remark, if it has any text. */
  #cutShort(className, remark) {
    const { reply, control } = this.#running;
    this.#running = null;
    control.abort();
    this.player.stop();
    if (!reply.text.trim()) {
      this.#history.remove(reply);
      return false;
    }
    reply.finish();
    reply.remark(className, remark);
    return true;
  }

  /** Streams the reply to `asked`. An error has `full` if they would fit without the earlier turns. */
  async #answer(asked, voice, makeRoom) {
    const { reply, control } = this.#running;
    for (;;) {
      const turns = (await this.#history.remembered()).filter((turn) => turn !== reply);
      const earlier = turns.filter((turn) => !asked.includes(turn));
      try {
        return await this.#stream(turns, voice, reply, control.signal);
      } catch (error) {
        if (isTooMuch(error) && earlier.length) error.full = await fits(await requestOf(asked, voice), control.signal);
        control.signal.throwIfAborted();
        if (!(error.full && makeRoom)) throw plainError(error, turns);
        this.#history.forgetOlderHalf(earlier);
      }
    }
  }

  async #stream(turns, voice, reply, signal) {
    const request = { ...(await requestOf(turns, voice)), stream: true, prompt_cache_key: TAB };
    const sent = performance.now();
    let heard = false;
    for await (const { choices, warnings = [] } of complete(request, signal)) {
      const [{ delta, finish_reason }] = choices;
      reply.write(delta.content ?? delta.audio?.transcript ?? "");
      if (reply.text) this.#history.dropPrevious(); // the new chat has begun
      if (delta.audio?.data) {
        if (!heard) reply.remark("note", `First audio after ${((performance.now() - sent) / 1000).toFixed(2)} s`);
        heard = true;
        this.player.play(delta.audio.data);
      }
      if (finish_reason === "length") reply.remark("note", "Cut short at a length limit");
      for (const warning of warnings) reply.remark("warning", plainWarning(warning, filesOf(turns)));
    }
  }
}

async function requestOf(turns, voice) {
  const messages = await Promise.all(turns.map((turn) => turn.chatMessage()));
  return voice ? { messages, modalities: ["text", "audio"], audio: { voice, format: "pcm16" } } : { messages };
}
