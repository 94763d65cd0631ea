// The message being written: its text and its files.

import { element } from "./dom.js";
import { kindOf } from "./files.js";
import { discard, thumbnail } from "./previews.js";

const ALWAYS_SHOWN = /^image\/(png|jpeg|gif|webp)$/; // by every browser, unless the file is damaged

export class Draft {
  #chips = []; // each has a `file` and its `node`
  #field;
  #list;
  #onRemove;

  constructor(field, list, onRemove) {
    this.#field = field;
    this.#list = list;
    this.#onRemove = onRemove;
  }

  get #files() {
    return this.#chips.map(({ file }) => file);
  }

  get empty() {
    return !this.#files.length && !this.#field.value.trim();
  }

  /** Attaches what can be, up to `maxBytes` in all, and throws about the rest. */
  attach(files, maxBytes) {
    const others = files.filter((file) => !kindOf(file)).map((file) => file.name);
    const refusals = others.length ? [`Only pictures, sound and video can be attached, not ${others.join(", ")}.`] : [];
    for (const file of files.filter(kindOf)) {
      const total = this.#files.reduce((sum, each) => sum + each.size, file.size);
      if (total <= maxBytes) this.#list.append(this.#addChip(file, this.#chips.length));
      else refusals.push(tooLarge(file, maxBytes));
    }
    if (refusals.length) throw new Error(refusals.join(" "));
  }

  /** The message, as its `text` and its `files`. */
  toJSON() {
    return { text: this.#field.value, files: this.#files };
  }

  take() {
    const message = this.toJSON();
    this.#field.value = "";
    for (const { node } of this.#chips.splice(0)) discard(node);
    return message;
  }

  /** Puts messages back into the box. What was written in the meantime stays, after them. */
  putBack(messages) {
    if (!messages.length) return;
    this.#field.value = [...messages.map(({ text }) => text), this.#field.value].filter(Boolean).join("\n");
    this.#list.prepend(...messages.flatMap(({ files }) => files).map((file, index) => this.#addChip(file, index)));
  }

  /** Marks the file that was refused, if it is attached. */
  markBroken(file) {
    const chip = this.#chips.find((each) => each.file === file);
    if (!chip) return;
    mark(chip.node, "Cannot be used");
    chip.node.scrollIntoView({ block: "nearest" });
  }

  #addChip(file, index) {
    const remove = element("button", { type: "button", ariaLabel: `Remove ${file.name}` }, "×");
    const picture = thumbnail(file, () => {
      if (ALWAYS_SHOWN.test(file.type) && !node.matches(".broken")) mark(node, "May be damaged");
    });
    const lines = [element("p", { title: file.name }, file.name), element("p", { className: "problem" })];
    const node = element("li", {}, picture, element("div", {}, ...lines), remove);
    remove.onclick = () => {
      this.#chips = this.#chips.filter((chip) => chip.node !== node);
      discard(node);
      this.#field.focus();
      this.#onRemove(file);
    };
    this.#chips.splice(index, 0, { file, node });
    return node;
  }
}

function mark(chip, problem) {
  chip.classList.add("broken");
  chip.querySelector(".problem").textContent = problem;
}

function tooLarge(file, maxBytes) {
  const [size, limit] = [file.size, maxBytes].map((bytes) => `${(bytes / 1e6).toFixed(1)} MB`);
  const cure = file.size > maxBytes ? "Attach a smaller file." : "Remove another file first.";
  return `${file.name} (${size}) was not attached: this server takes ${limit} of files in all. ${cure}`;
}
