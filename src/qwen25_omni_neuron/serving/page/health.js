// Notices a server that has frozen. Its connections stay open, so nothing else would fail for minutes.

import { isAnswering } from "./api.js";

const EVERY_MS = 3000;
const PATIENCE_MS = 7000;

/** Asks the server while `isAwaited()`, and calls `onChange(answers)` when it stops or starts to answer. */
export function watchServer(isAwaited, onChange) {
  let answered = true;
  async function check() {
    const answers = !isAwaited() || (await isAnswering(PATIENCE_MS));
    if (answers !== answered) onChange((answered = answers));
    setTimeout(check, EVERY_MS);
  }
  setTimeout(check, EVERY_MS);
}
