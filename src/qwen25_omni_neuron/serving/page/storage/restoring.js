// What a reload keeps: the chat, the draft and the voice. The API key is never among them.

import { $ } from "../dom.js";
import { showNews } from "../notices.js";
import { TabStorage } from "./tab.js";

/** Restores them, and saves them from then on. */
export async function restoreAndKeep(history, draft, voices) {
  const storage = new TabStorage();
  try {
    const saved = await storage.load();
    if (saved) {
      restoreDraft(draft, saved.draft);
      history.restore(saved.history);
      voices.choose(saved.voices);
    }
  } catch {
    showNews("The chat from before the reload could not be restored."); // another release may have saved it
  }
  storage.keep(() => ({ history, draft, voices }));
  // A file takes time to write, so that starts at once. Text is also saved as the page goes.
  new MutationObserver(() => storage.save()).observe($("attachments"), { childList: true });
  const saveSoon = () => storage.saveSoon();
  new MutationObserver(saveSoon).observe($("log"), { childList: true, characterData: true, subtree: true });
  for (const id of ["text", "voice"]) $(id).addEventListener("input", saveSoon);
}

function restoreDraft(draft, { text, files }) {
  const lost = files.filter((file) => !(file instanceof File));
  for (const name of lost) showNews(`“${name}” was lost in the reload. Attach it again.`);
  draft.putBack([{ text, files: files.filter((file) => !lost.includes(file)) }]);
}
