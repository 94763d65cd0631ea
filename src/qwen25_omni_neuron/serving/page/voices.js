// The menu of voices. Its value is a voice's name, or "" for text only.

export class VoiceMenu {
  #select;
  #wanted = null; // until the server has named its voices

  constructor(select) {
    this.#select = select;
  }

  /** The choice, or null if there is none yet. */
  toJSON() {
    return this.#select.hidden ? this.#wanted : this.#select.value;
  }

  /** Chooses a voice, now or once the server offers it. */
  choose(voice) {
    this.#wanted = voice;
    if ([...this.#select.options].some(({ value }) => value === voice)) this.#select.value = voice;
  }

  /** Offers these voices, and keeps the choice if it is still there. */
  show(voices) {
    const chosen = this.toJSON();
    this.#select.replaceChildren(...voices.map((voice) => new Option(voice)), new Option("Text only", ""));
    this.choose(chosen);
    this.#select.hidden = false;
  }
}
