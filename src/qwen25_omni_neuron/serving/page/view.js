// Draws the turns. Every string becomes a text node, never markup.

// For files that some systems give no media type.
const ENDINGS = { image: /\.(heic|heif|avif)$/i, audio: /\.(opus|amr|caf|aiff?|wma)$/i, video: /\.(mkv|flv)$/i };

export function kindOf(file) {
  return Object.keys(ENDINGS).find((kind) => file.type.startsWith(`${kind}/`) || ENDINGS[kind].test(file.name));
}

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function userTurn({ text, files }) {
  const words = element("p", { className: "text", dir: "auto" }, text.trim());
  return element("article", { className: "turn user", ariaLabel: "You" }, ...files.map(preview), words);
}

export function removeTurns(...turns) {
  for (const turn of turns) {
    for (const media of turn.querySelectorAll("[src]")) URL.revokeObjectURL(media.src);
    turn.remove();
  }
}

export class ReplyTurn {
  #text = element("p", { className: "text", dir: "auto" });
  node = element("article", { className: "turn reply", ariaLabel: "Reply", ariaBusy: "true" }, this.#text);

  get text() {
    return this.#text.textContent;
  }

  write(text) {
    this.#text.append(text);
  }

  remark(className, text) {
    this.node.append(element("p", { className }, text));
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

function preview(file) {
  const kind = kindOf(file);
  const src = URL.createObjectURL(file);
  const media =
    kind === "image"
      ? element("img", { src, alt: file.name })
      : element(kind, { src, controls: true, ariaLabel: file.name });
  // The server reads more formats than a browser shows.
  media.onerror = () => {
    URL.revokeObjectURL(src);
    media.replaceWith(element("p", { className: "note" }, file.name));
  };
  return media;
}
