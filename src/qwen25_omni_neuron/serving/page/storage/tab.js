// Keeps the tab's state across a reload: JSON in sessionStorage, which names its files by id.

import { randomId } from "../dom.js";
import { setNotice } from "../notices.js";
import { newSecret, readFiles, sweepFiles, writeFiles } from "./files.js";

const NAME = `qwen25-omni ${location.pathname}`; // one proxy may have several servers behind it
const PAUSE_MS = 500;
const VISIT_MS = 3600 * 1000; // how often an open tab says that its files are still wanted
const NO_TEXT = "This browser's storage is full or turned off, so a reload would lose this chat.";
const NO_FILES = `${
  isSecureContext ? "This browser's storage is full or turned off" : "This page is not on localhost or HTTPS"
}, so a reload would lose this chat's files.`;

export class TabStorage {
  #tab = randomId();
  #secret = newSecret();
  #ids = new WeakMap(); // of files
  #written = ""; // the ids of the files that were last written
  #writing = Promise.resolve();
  #hidden = false;
  #stateOf;
  #timer;

  /** Returns the saved state, or null. A file that cannot be had is given as its name. */
  async load() {
    const { tab, secret, left, state } = read();
    if (!state) return null;
    // A duplicate of an open tab starts with a copy of its sessionStorage. It must not share its files.
    if (left) [this.#tab, this.#secret] = [tab, secret];
    const stored = await readFiles(tab, secret).catch(() => new Map());
    const files = new Map();
    const fileOf = ({ fileId, name, type }) => {
      if (!stored.has(fileId)) return name;
      if (!files.has(fileId)) files.set(fileId, new File([stored.get(fileId)], name, { type }));
      this.#ids.set(files.get(fileId), fileId);
      return files.get(fileId);
    };
    this.#written = null;
    return JSON.parse(state, (key, value) => (value?.fileId ? fileOf(value) : value));
  }

  /** Saves what `stateOf()` returns: now, when asked to, and when the page goes. */
  keep(stateOf) {
    this.#stateOf = stateOf;
    for (const type of ["pagehide", "pageshow"]) {
      addEventListener(type, () => {
        this.#hidden = type === "pagehide";
        this.save();
      });
    }
    addEventListener("visibilitychange", () => this.save()); // a phone may close a hidden tab with no other event
    setInterval(() => {
      if (this.#written) this.#written = null;
      this.save();
    }, VISIT_MS);
    this.save();
    this.#writing.then(sweepFiles).catch(() => {}); // a failure shows when there is a file to write
  }

  saveSoon() {
    this.#timer ??= setTimeout(() => this.save(), PAUSE_MS);
  }

  save() {
    clearTimeout(this.#timer);
    this.#timer = null;
    if (!this.#stateOf) return;
    const files = new Map();
    const state = JSON.stringify(this.#stateOf(), (key, value) => {
      if (!(value instanceof File)) return value;
      if (!this.#ids.has(value)) this.#ids.set(value, randomId());
      files.set(this.#ids.get(value), value);
      return { fileId: this.#ids.get(value), name: value.name, type: value.type };
    });
    const saved = write({ tab: this.#tab, secret: this.#secret, left: this.#hidden, state });
    setNotice("text storage", saved ? null : NO_TEXT);
    this.#saveFiles(saved ? files : new Map());
  }

  #saveFiles(files) {
    const ids = [...files.keys()].sort().join();
    if (ids === this.#written) return;
    this.#written = ids;
    this.#writing = this.#writing
      .then(() => writeFiles(this.#tab, this.#secret, files))
      .then(
        () => setNotice("file storage", null),
        () => setNotice("file storage", files.size ? NO_FILES : null),
      );
  }
}

function read() {
  try {
    return JSON.parse(sessionStorage.getItem(NAME)) ?? {};
  } catch {
    return {}; // the next `write` says so
  }
}

/** Tells whether it worked. If not, no older state is left to be taken for the latest. */
function write(record) {
  try {
    sessionStorage.removeItem(NAME);
    sessionStorage.setItem(NAME, JSON.stringify(record));
    return true;
  } catch {
    return false;
  }
}
