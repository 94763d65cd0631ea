// The chat's turns, typed and spoken, and those of the chat before it while that can be brought back.

import { discard } from "./previews.js";
import { restoreTurn } from "./turns.js";

export class History {
  turns = [];
  #previous = [];
  #log;

  constructor(log) {
    this.#log = log;
  }

  get canUndo() {
    return this.#previous.length > 0;
  }

  /** The typed messages at the end, which have no reply and none on its way. */
  get unanswered() {
    return this.turns.slice(this.turns.findLastIndex(({ role, spoken }) => role !== "user" || spoken) + 1);
  }

  /** The turns that the model is to see, once the last live conversation's transcripts have come. */
  async remembered() {
    const turns = [...this.turns];
    await Promise.all(turns.map((turn) => turn.finished));
    return turns.filter((turn) => !turn.forgotten && !turn.empty);
  }

  add(turn) {
    this.turns.push(turn);
    this.#log.append(turn.node);
    return turn;
  }

  remove(...turns) {
    this.turns = this.turns.filter((turn) => !turns.includes(turn));
    for (const { node } of turns) discard(node);
  }

  /** Forgets the older half of `turns`, and any reply that would be left without its question. */
  forgetOlderHalf(turns) {
    const kept = turns.find(({ role }, index) => index >= turns.length / 2 && role === "user");
    const end = this.turns.indexOf(kept ?? turns.at(-1)) + (kept ? 0 : 1);
    for (const turn of this.turns.slice(0, end)) turn.forget();
  }

  startAnew() {
    if (!this.turns.length) return; // or a second press would lose the chat for good
    this.dropPrevious();
    this.#previous = this.turns;
    this.#show([]);
  }

  /** Brings back the previous chat, in place of an empty one. */
  undo() {
    this.#show([...this.#previous.splice(0), ...this.turns]);
  }

  dropPrevious() {
    for (const { node } of this.#previous.splice(0)) discard(node);
  }

  /** What `restore` takes. */
  toJSON() {
    const turns = this.turns.filter(({ role, unfinished, text }) => role === "user" || !unfinished || text.trim());
    return { turns, previous: this.#previous };
  }

  restore({ turns, previous }) {
    this.#previous = previous.map(restoreTurn);
    this.#show(turns.map(restoreTurn));
  }

  #show(turns) {
    this.turns = turns;
    this.#log.replaceChildren(...turns.map(({ node }) => node));
  }
}
