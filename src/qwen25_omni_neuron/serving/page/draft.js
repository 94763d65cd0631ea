// The message being written: its text and its files.

import { element } from "./dom.js";
import { kindOf } from "./files.js";

export class Draft {
  #files = [];
  #field;
  #list;
  #onRemove;

  constructor(field, list, onRemove) {
    this.#field = field;
    this.#list = list;
    this.#onRemove = onRemove;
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
      if (total <= maxBytes) this.#show([...this.#files, file]);
      else refusals.push(tooLarge(file, maxBytes));
    }
    if (refusals.length) throw new Error(refusals.join(" "));
  }

  take() {
    const message = { text: this.#field.value, files: this.#files };
    this.#field.value = "";
    this.#show([]);
    return message;
  }

  /** Puts messages back into the box. What was written in the meantime stays, after them. */
  putBack(messages) {
    if (!messages.length) return;
    this.#field.value = [...messages.map(({ text }) => text), this.#field.value].filter(Boolean).join("\n");
    this.#show([...messages.flatMap(({ files }) => files), ...this.#files]);
  }

  #show(files) {
    this.#files = files;
    const chips = files.map((file, index) => {
      const remove = element("button", { type: "button", ariaLabel: `Remove ${file.name}` }, `× ${file.name}`);
      remove.onclick = () => {
        this.#show(files.toSpliced(index, 1));
        this.#field.focus();
        this.#onRemove(file);
      };
      return element("li", {}, remove);
    });
    this.#list.replaceChildren(...chips);
  }
}

function tooLarge(file, maxBytes) {
  const [size, limit] = [file.size, maxBytes].map((bytes) => `${(bytes / 1e6).toFixed(1)} MB`);
  const cure = file.size > maxBytes ? "Attach a smaller file." : "Remove another file first.";
  return `${file.name} (${size}) was not attached: this server takes ${limit} of files in all. ${cure}`;
}
