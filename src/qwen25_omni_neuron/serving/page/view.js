// Draws the turns. Every string becomes a text node, never markup.

import { element } from "./dom.js";
import { kindOf } from "./files.js";
import { render } from "./markdown.js";

export function userTurn({ text, files }) {
  const turn = element("article", { className: "turn user", ariaLabel: "You" });
  if (files.length) turn.append(previews(files));
  if (text.trim()) turn.append(element("p", { className: "text", dir: "auto" }, text.trim()));
  return turn;
}

export function removeTurns(...turns) {
  for (const turn of turns) {
    for (const media of turn.querySelectorAll("[src]")) URL.revokeObjectURL(media.src);
    turn.remove();
  }
}

/** What the user says in a live conversation. It takes its place when they start, and gets its words later. */
export class SpokenTurn {
  text = "";
  #body = element("p", { className: "text", dir: "auto" });
  node = element("article", { className: "turn user", ariaLabel: "You", ariaBusy: "true" }, this.#body);

  showFrame(canvas) {
    const show = (blob) => this.node.prepend(previews([new File([blob], "Camera", { type: blob.type })]));
    canvas.toBlob(show, "image/jpeg"); // a canvas for each turn would fill memory in a long call
  }

  finish(text) {
    this.text = this.#body.textContent = text.trim();
    if (!this.text) this.node.append(element("p", { className: "note" }, "Spoken, with no transcript"));
    this.node.ariaBusy = "false";
  }
}

export class ReplyTurn {
  text = ""; // as the model wrote it
  #body = element("div", { className: "text", dir: "auto" });
  #frame;
  node = element("article", { className: "turn reply", ariaLabel: "Reply", ariaBusy: "true" }, this.#body);

  write(text) {
    this.text += text;
    this.#frame ??= requestAnimationFrame(() => this.#draw());
  }

  finish() {
    this.#draw();
    this.node.ariaBusy = "false";
  }

  remark(className, text) {
    this.node.append(element("p", { className }, text));
  }

  /** Replaces only the blocks that changed, so that a selection in the earlier ones survives. */
  #draw() {
    this.#frame = null;
    const [old, blocks] = [[...this.#body.children], render(this.text)];
    let same = 0;
    while (old[same]?.isEqualNode(blocks[same] ?? null)) same++;
    for (const block of old.slice(same)) block.remove();
    this.#body.append(...blocks.slice(same));
  }
}

/** Keeps the end in view as the log grows, unless the reader has scrolled up. */
export function follow(scroller, log) {
  let following = true;
  let top = 0;
  scroller.addEventListener("scroll", () => {
    const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 8;
    following = atEnd || (following && scroller.scrollTop >= top);
    top = scroller.scrollTop;
  });
  const sizes = new ResizeObserver(() => following && scroller.scrollTo(0, scroller.scrollHeight));
  sizes.observe(log);
  sizes.observe(scroller); // it shrinks as the message box grows
}

function previews(files) {
  return element("div", { className: "media" }, ...files.map(preview));
}

function preview(file) {
  const kind = kindOf(file);
  const src = URL.createObjectURL(file);
  const media =
    kind === "image"
      ? element("img", { src, title: file.name, alt: file.name })
      : element(kind, { src, title: file.name, controls: true, ariaLabel: file.name });
  // The server reads more formats than a browser shows.
  const showName = () => {
    URL.revokeObjectURL(src);
    media.replaceWith(element("p", { className: "file" }, file.name));
  };
  media.onerror = showName;
  // A browser that can play only a video's sound reports no error.
  if (kind === "video") media.onloadedmetadata = () => media.videoWidth || showName();
  return media;
}
