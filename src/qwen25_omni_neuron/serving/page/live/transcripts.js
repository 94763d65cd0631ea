// The user's spoken turns that still await their words.

const PATIENCE_MS = 30_000; // for each transcript, once the call has ended

export class Transcripts {
  #awaited = new Map(); // each turn, by its item's id
  #onLast;
  #timer;

  expect(id, turn) {
    this.#awaited.set(id, turn);
  }

  /** Gives a turn its words, which are empty if it gets none. */
  finish(id, text) {
    const turn = this.#awaited.get(id);
    if (!turn) return;
    turn.finish(text);
    this.#awaited.delete(id);
    if (this.#onLast) this.awaitLast(this.#onLast);
  }

  /** Calls `onLast` once no turn is waiting. It gives up on them if the next takes too long. */
  awaitLast(onLast) {
    this.#onLast = onLast;
    clearTimeout(this.#timer);
    if (this.#awaited.size) this.#timer = setTimeout(() => this.giveUp(), PATIENCE_MS);
    else onLast();
  }

  giveUp() {
    for (const id of this.#awaited.keys()) this.finish(id, "");
  }
}
