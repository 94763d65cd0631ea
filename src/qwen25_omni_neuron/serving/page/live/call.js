// One hands-free conversation: it sends the microphone, and plays and draws what the server sends back.

import { Player } from "../player.js";
import { ReplyTurn, SpokenTurn, removeTurns } from "../view.js";
import { Capture } from "./capture.js";
import { openSocket } from "./socket.js";

const LEAD_SECONDS = 0.05; // shorter than a chat's, since it adds to every wait
const SPEECH_PAD_MS = 100; // the server puts the end of speech this long after the last word

export class Call {
  turns = []; // each has `role`, and a `view` with its `text`
  #control = new AbortController();
  #player = new Player(LEAD_SECONDS);
  #spoken = new Map(); // the user's turns that await a transcript, by item
  #reply; // the one that is arriving or playing: its response's `id`, `view`, `itemId` and `seconds` of sound
  #speechEnd; // of the user's last turn, on the player's clock
  #capture;
  #send;
  #page;

  /** `page` has the `log`, the `camera`, `onState(name)`, `onError(error)` and `onLost(error)`, which ends the call. */
  constructor(page) {
    this.#page = page;
  }

  /** Call it from a click or a key press. `history` is the earlier turns, each with `role` and `text`. */
  async start(voice, history) {
    const { signal } = this.#control;
    const onLost = (error) => signal.aborted || this.#page.onLost(error);
    const onEvent = (event) => (event.type === "session.created" ? this.#begin(voice, history) : this.#handle(event));
    this.#page.onState("connecting");
    try {
      this.#player.wake();
      this.#capture = await Capture.open(this.#player.context, signal, onLost);
      this.#send = openSocket(signal, onEvent, onLost);
    } catch (error) {
      onLost(error);
    }
  }

  end() {
    this.#control.abort();
    this.#cutReply("Stopped");
    this.#player.context?.close();
    for (const view of this.#spoken.values()) view.finish("");
  }

  #begin(voice, history) {
    const audio = { input: { transcription: {}, turn_detection: { type: "server_vad" } } };
    if (voice) audio.output = { voice };
    const session = { type: "realtime", output_modalities: [voice ? "audio" : "text"], audio };
    this.#send("session.update", { session });
    for (const { role, text } of history) {
      this.#addItem(role, { type: role === "user" ? "input_text" : "output_text", text });
    }
    this.#capture.listen((piece) => this.#send("input_audio_buffer.append", { audio: piece }));
    this.#page.onState("listening");
  }

  #handle(event) {
    // What is still on its way of an interrupted reply is dropped.
    if (event.response_id && event.response_id !== this.#reply?.id) return;
    switch (event.type) {
      case "input_audio_buffer.speech_started":
        return this.#onSpeech(event.item_id);
      case "input_audio_buffer.speech_stopped":
        this.#speechEnd = this.#capture.timeOf(event.audio_end_ms - SPEECH_PAD_MS);
        return this.#page.onState("thinking");
      case "conversation.item.input_audio_transcription.completed":
      case "conversation.item.input_audio_transcription.failed":
        this.#spoken.get(event.item_id)?.finish(event.transcript ?? "");
        return this.#spoken.delete(event.item_id);
      case "response.created":
        this.#reply = { id: event.response.id, view: this.#addTurn("assistant", new ReplyTurn()), seconds: 0 };
        return;
      case "response.output_text.delta":
        this.#page.onState("writing");
        return this.#reply.view.write(event.delta);
      case "response.output_audio_transcript.delta":
        this.#reply.itemId = event.item_id;
        return this.#reply.view.write(event.delta);
      case "response.output_audio.delta":
        this.#reply.itemId = event.item_id;
        return this.#play(event.delta);
      case "response.done":
        return this.#onDone(event.response);
      case "error":
        return this.#page.onError(new Error(event.error.message));
    }
  }

  #onSpeech(itemId) {
    this.#cutReply("Interrupted");
    const view = this.#addTurn("user", new SpokenTurn());
    this.#spoken.set(itemId, view);
    this.#page.onState("hearing");
    // A frame sent at the end of the turn would discard the reply that the server starts early.
    const frame = this.#page.camera.frame();
    if (!frame) return;
    this.#addItem("user", { type: "input_image", image_url: frame.toDataURL("image/jpeg", 0.8) });
    view.showFrame(frame);
  }

  #play(base64) {
    const { start, seconds } = this.#player.play(base64);
    if (!this.#reply.seconds) {
      const wait = start + (this.#player.context.outputLatency ?? 0) - this.#speechEnd;
      this.#reply.view.remark("note", `First sound ${wait.toFixed(2)} s after you finished`);
      this.#page.onState("speaking");
    }
    this.#reply.seconds += seconds;
  }

  async #onDone({ id, status, status_details }) {
    const reply = this.#reply;
    if (id !== reply?.id || status === "cancelled") return; // only the user's speech cancels, and that ends the reply
    reply.view.finish();
    if (status === "incomplete") reply.view.remark("note", "Cut short at a length limit");
    if (status === "failed") this.#page.onError(new Error(`The reply failed. ${status_details?.error?.message ?? ""}`));
    await this.#player.ended;
    if (reply !== this.#reply) return;
    this.#closeReply();
    this.#page.onState("listening");
  }

  /** Silences the running reply, and tells the server how much of it was heard. */
  #cutReply(remark) {
    if (!this.#reply) return;
    const { itemId, seconds, view } = this.#reply;
    const heardMs = Math.max(0, Math.floor((seconds - this.#player.stop()) * 1000));
    if (itemId) this.#send("conversation.item.truncate", { item_id: itemId, content_index: 0, audio_end_ms: heardMs });
    view.remark("note", heardMs ? `${remark} after ${(heardMs / 1000).toFixed(1)} s` : remark);
    this.#closeReply();
  }

  #closeReply() {
    const { view, seconds } = this.#reply;
    this.#reply = null;
    view.finish();
    if (!seconds && !view.text.trim()) removeTurns(view.node);
  }

  #addTurn(role, view) {
    this.turns.push({ role, view });
    this.#page.log.append(view.node);
    return view;
  }

  #addItem(role, part) {
    this.#send("conversation.item.create", { item: { type: "message", role, content: [part] } });
  }
}
