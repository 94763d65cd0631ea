// Shows files: in full once they are sent, and as thumbnails before.

import { element } from "./dom.js";
import { kindOf } from "./files.js";

const SYMBOLS = { image: "▣", audio: "♪", video: "▶" };

/** The file itself, or its name if the browser cannot show it. The server reads more formats. */
export function preview(file) {
  const media = mediaOf(file, () => media.replaceWith(element("p", { className: "file" }, file.name)));
  if (media.localName === "img") media.alt = file.name;
  else Object.assign(media, { controls: true, ariaLabel: file.name });
  return media;
}

/** A small picture of the file, or a symbol for its kind. `onFailure` is called if the browser cannot show it. */
export function thumbnail(file, onFailure) {
  const kind = kindOf(file);
  const box = element("span", { className: "thumbnail", ariaHidden: "true" }, SYMBOLS[kind]);
  if (kind === "audio") return box;
  const media = mediaOf(file, () => {
    box.replaceChildren(SYMBOLS[kind]);
    onFailure();
  });
  box.replaceChildren(media);
  return box;
}

/** Removes a node, and frees the files that it shows. */
export function discard(node) {
  for (const media of node.querySelectorAll("[src]")) URL.revokeObjectURL(media.src);
  node.remove();
}

export function pauseMedia(node) {
  for (const media of node.querySelectorAll("audio, video")) media.pause();
}

function mediaOf(file, onFailure) {
  const kind = kindOf(file);
  const media = element(kind === "image" ? "img" : kind, { src: URL.createObjectURL(file), title: file.name });
  const fail = () => {
    URL.revokeObjectURL(media.src);
    onFailure();
  };
  media.onerror = fail;
  // A browser that can play only a video's sound reports no error.
  if (kind === "video") media.onloadedmetadata = () => media.videoWidth || fail();
  return media;
}
