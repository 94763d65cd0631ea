// A tab's files, in IndexedDB, since sessionStorage has no room for them.
// All tabs share that database and it outlives them, so each file is kept under its tab's id.
// It is encrypted with a secret that only the tab's sessionStorage has, so nobody can read it once the tab is closed.

const KEPT_MS = 24 * 3600 * 1000; // after their tab was last seen
let opened;

/** Makes a tab's secret, in a form that JSON can hold. */
export const newSecret = () => [...crypto.getRandomValues(new Uint8Array(32))];

/** Returns the bytes of the tab's files, by id. */
export async function readFiles(tab, secret) {
  const request = await transact("readonly", (files) => files.getAll(allOf(tab)));
  const decrypted = request.result.map(async ({ id, iv, bytes }) => [id, await cipher("decrypt", secret, iv, bytes)]);
  return new Map(await Promise.all(decrypted));
}

/** Makes the tab's stored files those of `wanted`, a map by id. Only new ones are written. */
export async function writeFiles(tab, secret, wanted) {
  // This goes first and by itself, so that it frees room even if the new files do not fit.
  const stored = await transact("readwrite", (files, tabs) => {
    const keys = files.getAllKeys(allOf(tab));
    keys.onsuccess = () => keys.result.filter(([, id]) => !wanted.has(id)).forEach((key) => files.delete(key));
    tabs.put({ tab, seen: Date.now() });
    return keys;
  });
  const ids = new Set(stored.result.map(([, id]) => id));
  for (const [id, file] of wanted) {
    if (ids.has(id)) continue;
    const plain = await file.arrayBuffer().catch(() => null); // sending it, or a reload, reports that
    if (!plain) continue;
    const iv = crypto.getRandomValues(new Uint8Array(12));
    const bytes = await cipher("encrypt", secret, iv, plain);
    await transact("readwrite", (files) => files.put({ tab, id, iv, bytes }));
  }
}

/** Deletes the files of the tabs that have not been seen for a day. */
export function sweepFiles() {
  return transact("readwrite", (files, tabs) => {
    tabs.getAll().onsuccess = ({ target }) => {
      for (const { tab } of target.result.filter(({ seen }) => Date.now() - seen > KEPT_MS)) {
        files.delete(allOf(tab));
        tabs.delete(tab);
      }
    };
  });
}

async function cipher(action, secret, iv, bytes) {
  const key = await crypto.subtle.importKey("raw", new Uint8Array(secret), "AES-GCM", false, [action]);
  return crypto.subtle[action]({ name: "AES-GCM", iv }, key, bytes);
}

function allOf(tab) {
  return IDBKeyRange.bound([tab], [tab, []]); // an array sorts after every id
}

/** Calls `act(files, tabs)` with the two stores, and returns its result once the transaction is done. */
async function transact(mode, act) {
  const transaction = (await (opened ??= open())).transaction(["files", "tabs"], mode);
  const result = act(transaction.objectStore("files"), transaction.objectStore("tabs"));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(result);
    transaction.onabort = () => reject(transaction.error);
  });
}

function open() {
  return new Promise((resolve, reject) => {
    const request = indexedDB.open("qwen25-omni");
    request.onupgradeneeded = () => {
      request.result.createObjectStore("files", { keyPath: ["tab", "id"] });
      request.result.createObjectStore("tabs", { keyPath: "tab" });
    };
    request.onsuccess = () => {
      request.result.onclose = () => (opened = null); // as when the site's data is cleared
      resolve(request.result);
    };
    request.onerror = () => reject(request.error);
  });
}
