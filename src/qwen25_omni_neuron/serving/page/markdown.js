// Shows a reply's Markdown. The server parses it, and text that it has not parsed yet shows as it was written.

import { parseMarkdown } from "./api.js";
import { element } from "./dom.js";

const MAX_BYTES = 2 ** 16; // the most that the server parses
const PAUSE_MS = 200;
const CHARACTERS_A_MS = 20; // a longer text is sent less often, so that each reply costs the server little
const unparsed = new Set(); // those that wait for the server
let connected = false; // until then a server with a key would refuse each restored reply

/** Call it when the page has connected, and when the server answers again. */
export function resumeMarkdown() {
  connected = true;
  for (const each of unparsed) each.parse();
}

export class Markdown {
  text = "";
  node = element("div", { className: "text", dir: "auto" });
  #parsed = 0; // how much of the text the blocks show
  #rest = new Text(); // the text after that
  #timer;
  #request = Promise.resolve();

  write(text) {
    if (!text) return;
    this.text += text;
    this.#showRest();
    this.#timer ??= setTimeout(() => this.parse(), PAUSE_MS + this.text.length / CHARACTERS_A_MS);
  }

  /** Settles once the text so far is formatted, or cannot be. One request runs at a time. */
  parse() {
    clearTimeout(this.#timer);
    this.#request = this.#request.then(() => this.#parse());
    return this.#request;
  }

  async #parse() {
    const { text } = this;
    this.#timer = null;
    unparsed.delete(this);
    if (text.length === this.#parsed || new Blob([text]).size > MAX_BYTES) return;
    const blocks = connected && (await parseMarkdown(text).catch(() => null));
    if (!blocks) return unparsed.add(this);
    this.#parsed = text.length;
    this.#rest.remove();
    this.#replaceChanged(blocks.map(nodeOf));
    this.#showRest();
  }

  /** Leaves the blocks that are the same, so that a selection in them survives. */
  #replaceChanged(blocks) {
    const old = [...this.node.children];
    let same = 0;
    while (old[same]?.isEqualNode(blocks[same] ?? null)) same++;
    for (const block of old.slice(same)) block.remove();
    this.node.append(...blocks.slice(same));
  }

  /** Continues the last paragraph or piece of code with the text that is not parsed. */
  #showRest() {
    if (this.text.length === this.#parsed) return;
    this.#rest.data = this.text.slice(this.text.slice(0, this.#parsed).trimEnd().length);
    if (this.#rest.parentNode) return;
    let last = this.node.lastElementChild;
    while (last?.matches("ul, ol, li, blockquote, pre")) last = last.lastElementChild;
    if (!last || last.matches("table, hr")) last = this.node.appendChild(element("p", { dir: "auto" }));
    last.append(this.#rest);
  }
}

function nodeOf(tree) {
  if (typeof tree === "string") return tree;
  const [tag, properties, ...children] = tree;
  return element(tag, properties, ...children.map(nodeOf));
}
