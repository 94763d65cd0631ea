// Keeps the chat's turns and the server's items in step: it sends the former, and marks what became of them.

import { showNews } from "../notices.js";
import { plainWarning } from "../wording.js";
import { TOO_LONG, partOf } from "./carry.js";

const OUTGROWN = "This conversation has outgrown the model's memory, so the oldest turns are forgotten.";
const PARTLY_FORGOTTEN = "The model forgot part of this during a call";
const TOO_MUCH = ["context_length_exceeded", "limit_exceeded", "event_too_large"];

export class Items {
  #held = new Map(); // by id, each item's `turn`, its `file` if it is one, and `settle` if the page created it
  #warned = new Set(); // the warnings that were shown for an item
  #count = 0;
  #history;
  #send;

  constructor(history, send) {
    this.#history = history;
    this.#send = send;
  }

  /** Notes the turn that an item of the server's belongs to. */
  track(id, turn) {
    this.#held.set(id, { turn });
  }

  turnOf(id) {
    return this.#held.get(id)?.turn;
  }

  /** Sends earlier turns, and settles when the server has them. Each file is an item, so that it fails alone. */
  async carryOver(turns) {
    const sent = [];
    for (const turn of turns) {
      for (const file of turn.files) {
        await partOf(file).then(
          (part) => this.#create(turn, part, file),
          ({ reason }) => leaveOut(turn, file, reason),
        );
      }
      const type = turn.role === "user" ? "input_text" : "output_text";
      if (turn.text.trim()) sent.push(this.#create(turn, { type, text: turn.text }));
    }
    await Promise.all(sent);
  }

  /** Adds a part of a turn as an item. It settles when the server has taken or refused it. */
  #create(turn, part, file) {
    const id = `page_${++this.#count}`;
    const item = { id, type: "message", role: turn.role, content: [part] };
    this.#send("conversation.item.create", { event_id: id, item });
    return new Promise((settle) => this.#held.set(id, { turn, file, settle }));
  }

  onAdded(id) {
    this.#held.get(id)?.settle?.();
  }

  /** Tells whether the error refused one of the page's items. */
  onError({ event_id: id, code }) {
    if (!this.#held.has(id)) return false;
    const { turn, file, settle } = this.#held.get(id);
    this.#held.delete(id);
    leaveOut(turn, file, TOO_MUCH.includes(code) ? TOO_LONG : "the server could not use it");
    settle();
    return true;
  }

  /** A turn is forgotten with its last item, and so are earlier turns that have none. */
  onDeleted(id) {
    const { turn } = this.#held.get(id) ?? {};
    this.#held.delete(id);
    const { turns } = this.#history;
    const kept = new Set([...this.#held.values()].map((item) => item.turn));
    for (const each of turns.slice(0, turns.indexOf(turn) + 1)) {
      if (kept.has(each)) continue;
      each.unremark(PARTLY_FORGOTTEN);
      each.forget();
    }
    if (kept.has(turn)) turn.remark("note", PARTLY_FORGOTTEN);
    if (turns.includes(turn)) showNews(OUTGROWN);
  }

  /** Shows an event's warnings under its item's turn, or else under `reply`, or else above the controls. */
  showWarnings({ warnings = [], item, item_id: id = item?.id }, reply) {
    const { turn = reply, file } = this.#held.get(id) ?? {};
    for (const warning of warnings) {
      if (!id && this.#warned.has(warning)) continue; // a reply may repeat those of its items
      if (id) this.#warned.add(warning);
      const text = plainWarning(warning, () => file);
      if (turn?.node.isConnected) turn.remark("warning", text);
      else showNews(text);
    }
  }
}

/** Says it under the turn, and above the controls too, since the turn may be out of view. */
function leaveOut(turn, file, reason) {
  const text = `${file ? `“${file.name}”` : "A message"} was left out of Live, because ${reason}.`;
  turn.remark("warning", text);
  showNews(text);
}
