// One turn of the chat: what it holds, and how it is drawn. Every string becomes a text node, never markup.

import { element } from "./dom.js";
import { contentOf } from "./files.js";
import { Markdown } from "./markdown.js";
import { preview } from "./previews.js";

const FORGOTTEN = "Forgotten: the model no longer sees this";
const NO_TRANSCRIPT = "Spoken, with no transcript, so the model will not have it after this call";
const VIDEO = "Seen as a video. After this call, the model has only its last frame.";
const FRAMES_FORGOTTEN = "The model has forgotten what it saw here";

class Turn {
  forgotten = false;
  #remarks = new Map(); // the node of each, by its text

  constructor(className, ariaLabel) {
    this.node = element("article", { className: `turn ${className}`, ariaLabel });
  }

  /** Adds a "note" or a "warning" under the turn, unless it is there already. */
  remark(className, text) {
    if (!this.#remarks.has(text)) this.#remarks.set(text, this.node.appendChild(element("p", { className }, text)));
  }

  unremark(text) {
    this.#remarks.get(text)?.remove();
    this.#remarks.delete(text);
  }

  forget() {
    this.forgotten = true;
    this.node.classList.add("forgotten");
    this.remark("note", FORGOTTEN);
  }

  /** What `restoreTurn` takes. */
  toJSON() {
    const { role, text, files, spoken, unfinished, forgotten } = this;
    const remarks = [...this.#remarks].map(([words, { className }]) => [className, words]);
    return { role, text, files, spoken, unfinished, forgotten, remarks };
  }
}

export class UserTurn extends Turn {
  role = "user";
  files = [];
  #media = element("div", { className: "media" });
  #content;

  constructor({ text, files }) {
    super("user", "You");
    this.text = text;
    for (const file of files) this.addFile(file);
    if (text.trim()) this.node.append(element("p", { className: "text", dir: "auto" }, text.trim()));
  }

  get empty() {
    return !this.files.length && !this.text.trim();
  }

  addFile(file) {
    this.files.push(file);
    this.#media.append(preview(file));
    this.node.prepend(this.#media);
  }

  async chatMessage() {
    this.#content ??= contentOf(this); // read once, since a file may later change on disk
    return { role: this.role, content: await this.#content };
  }
}

/** What the user says in a live conversation. It takes its place when they start, and gets its words later. */
export class SpokenTurn extends UserTurn {
  spoken = true;
  unfinished = true;
  #body = element("p", { className: "text", dir: "auto" });
  #frames = element("div", { className: "media frames" });
  #previews = new Map(); // by each frame's file
  #onFinish;
  finished = new Promise((resolve) => (this.#onFinish = resolve));

  constructor({ files = [] } = {}) {
    super({ text: "", files });
    this.node.append(this.#body);
    this.node.ariaBusy = "true";
  }

  /** Shows the frames that the model saw. The last counts as the turn's file, which a typed chat sends. */
  addFrames(files) {
    if (!files.length) return;
    for (const file of files) this.#previews.set(file, this.#frames.appendChild(preview(file)));
    this.node.prepend(this.#frames);
    this.files.push(files.at(-1));
    if (files.length > 1) this.remark("note", VIDEO);
  }

  forgetFrame(file) {
    const node = this.#previews.get(file);
    this.#previews.delete(file);
    URL.revokeObjectURL(node.src);
    node.remove();
    this.files = this.files.filter((each) => each !== file);
    if (this.#previews.size) return;
    this.unremark(VIDEO);
    this.remark("note", FRAMES_FORGOTTEN);
  }

  finish(text) {
    this.text = this.#body.textContent = text.trim();
    if (!this.text) this.remark("note", NO_TRANSCRIPT);
    this.unfinished = false;
    this.node.ariaBusy = "false";
    this.#onFinish();
  }
}

export class ReplyTurn extends Turn {
  role = "assistant";
  files = [];
  unfinished = true;
  #body = new Markdown();

  constructor() {
    super("reply", "Reply");
    this.node.append(this.#body.node);
    this.node.ariaBusy = "true";
  }

  /** As the model wrote it. */
  get text() {
    return this.#body.text;
  }

  write(text) {
    this.#body.write(text);
  }

  finish() {
    this.unfinished = false;
    this.#body.parse().then(() => (this.node.ariaBusy = "false"));
  }

  chatMessage() {
    return { role: this.role, content: this.text };
  }
}

/** Makes a turn again after a reload. A file that could not be restored is given as its name. */
export function restoreTurn({ role, text, files, spoken, unfinished, forgotten, remarks }) {
  const kept = files.filter((file) => file instanceof File);
  const Kind = role === "assistant" ? ReplyTurn : spoken ? SpokenTurn : UserTurn;
  const turn = new Kind({ text, files: kept });
  turn.write?.(text);
  turn.finish?.(text);
  for (const remark of remarks) turn.remark(...remark);
  if (unfinished && !spoken) turn.remark("warning", "Interrupted by a reload");
  for (const name of files.filter((file) => !kept.includes(file))) {
    turn.remark("warning", `“${name}” was lost in a reload, so the model no longer has it.`);
  }
  if (forgotten) turn.forget();
  return turn;
}
