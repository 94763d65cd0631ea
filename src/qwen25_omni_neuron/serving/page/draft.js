// The message being written: its text and its files.

import { element, kindOf } from "./view.js";

export class Draft {
  #files = [];
  #field;
  #list;

  constructor(field, list) {
    this.#field = field;
    this.#list = list;
  }

  get empty() {
    return !this.#files.length && !this.#field.value.trim();
  }

  /** Attaches what can be, and throws about the rest. */
  attach(files) {
    this.#show([...this.#files, ...files.filter(kindOf)]);
    const refused = files.filter((file) => !kindOf(file)).map((file) => file.name);
    if (refused.length) throw new Error(`Only pictures, sound and video can be attached, not ${refused.join(", ")}.`);
  }

  take() {
    const message = { text: this.#field.value, files: this.#files };
    this.#field.value = "";
    this.#show([]);
    return message;
  }

  /** What was written in the meantime stays, after it. */
  putBack({ text, files }) {
    this.#field.value = [text, this.#field.value].filter(Boolean).join("\n");
    this.#show([...files, ...this.#files]);
  }

  #show(files) {
    this.#files = files;
    const chips = files.map((file, index) => {
      const remove = element("button", { type: "button", ariaLabel: `Remove ${file.name}` }, `× ${file.name}`);
      remove.onclick = () => {
        this.#show(files.toSpliced(index, 1));
        this.#field.focus();
      };
      return element("li", {}, remove);
    });
    this.#list.replaceChildren(...chips);
  }
}

/** A message as the content of a chat turn. */
export async function contentOf({ text, files }) {
  const parts = await Promise.all(files.map(partOf));
  return text.trim() ? [...parts, { type: "text", text }] : parts;
}

function partOf(file) {
  const type = `${kindOf(file)}_url`;
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve({ type, [type]: { url: reader.result } });
    reader.onerror = () => reject(new Error(`${file.name} cannot be read. Remove it and attach it again.`));
    reader.readAsDataURL(file);
  });
}
