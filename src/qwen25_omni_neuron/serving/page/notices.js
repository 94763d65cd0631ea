// Lines above the message box that tell of something other than a failed action.

import { $, element } from "./dom.js";

const shown = new Map(); // each topic's node

/** Shows `text` in place of the topic's last. With no text, the topic's line goes. */
export function setNotice(topic, text) {
  if (shown.get(topic)?.textContent === text) return;
  shown.get(topic)?.remove();
  shown.delete(topic);
  if (!text) return;
  const line = $("notices").appendChild(element("p", {}, text));
  line.scrollIntoView({ block: "nearest" });
  shown.set(topic, line);
}

/** Shows a line until `clearNews`. */
export function showNews(text) {
  setNotice(`news ${text}`, text);
}

export function clearNews() {
  for (const topic of shown.keys()) if (topic.startsWith("news ")) setNotice(topic, null);
}
