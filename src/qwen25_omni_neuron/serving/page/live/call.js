// One hands-free conversation: it sends the microphone, and plays and draws what the server sends back.

import { Player } from "../player.js";
import { ReplyTurn, SpokenTurn } from "../turns.js";
import { plainLiveError } from "../wording.js";
import { Capture } from "./capture.js";
import { Frames } from "./frames.js";
import { Items } from "./items.js";
import { openSocket } from "./socket.js";
import { Transcripts } from "./transcripts.js";

const LEAD_SECONDS = 0.05; // shorter than a chat's, since it adds to every wait
const SPEECH_PAD_MS = 96; // the server puts the end of speech this long after the last word
const LAST_COMMIT = "last_commit";

export class Call {
  #talking = new AbortController(); // aborted when the call ends
  #connected = new AbortController(); // and this once its last transcripts have come
  #player = new Player(LEAD_SECONDS);
  #transcripts = new Transcripts();
  #uncommitted; // the id of the user's turn, from its first word until the server takes it
  #reply; // the one that is arriving or playing: its response's `id`, `turn`, `itemId` and `seconds` of sound
  #speechEnd; // of the user's last turn, on the player's clock
  #capture;
  #items;
  #frames;
  #send;
  #page;

  /** `page` has the `history`, the `camera`, `onState(name)`, `onError(error)`, and `onLost(error)` to end the call. */
  constructor(page) {
    this.#page = page;
    const send = (type, fields) => this.#ended || this.#send(type, fields);
    this.#items = new Items(page.history, send);
    this.#frames = new Frames(page.camera, send);
  }

  get #ended() {
    return this.#talking.signal.aborted;
  }

  /** Call it from a click or a key press. */
  async start(voice) {
    const { signal } = this.#talking;
    const onLost = (error) => this.#ended || this.#page.onLost(error);
    const onClosed = (error) => {
      this.#transcripts.giveUp();
      onLost(error);
    };
    this.#page.onState("connecting");
    try {
      this.#player.wake();
      this.#capture = await Capture.open(this.#player.context, signal, onLost);
      const turns = await this.#page.history.remembered();
      signal.throwIfAborted();
      const onEvent = (event) => (event.type === "session.created" ? this.#begin(voice, turns) : this.#handle(event));
      this.#send = openSocket(this.#connected.signal, onEvent, onClosed);
    } catch (error) {
      onLost(error);
    }
  }

  /** Releases the microphone and stops the reply at once. The socket stays open for the last transcripts. */
  end() {
    this.#talking.abort();
    if (this.#reply?.turn.unfinished) this.#send("response.cancel");
    this.#cutReply("Stopped");
    this.#player.context?.close();
    if (this.#uncommitted) this.#send("input_audio_buffer.commit", { event_id: LAST_COMMIT });
    this.#transcripts.awaitLast(() => this.#connected.abort());
  }

  async #begin(voice, turns) {
    await this.#items.carryOver(turns); // before transcripts are on, since earlier recordings need none
    if (this.#ended) return;
    const audio = { input: { transcription: {}, turn_detection: { type: "semantic_vad" } } };
    if (voice) audio.output = { voice };
    const session = { type: "realtime", output_modalities: [voice ? "audio" : "text"], audio };
    this.#send("session.update", { session });
    this.#capture.listen((piece, seconds) => {
      if (this.#ended) return;
      this.#send("input_audio_buffer.append", { audio: piece });
      this.#frames.onSound(seconds);
    });
    this.#page.onState("listening");
  }

  #handle(event) {
    const isOfReply = this.#reply?.turn.text.trim() && this.#reply.id === (event.response_id ?? event.response?.id);
    if (!this.#frames.has(event.item?.id)) this.#items.showWarnings(event, isOfReply ? this.#reply.turn : null);
    this.#record(event);
    if (!this.#ended) this.#converse(event);
    else if (event.type === "response.created") this.#send("response.cancel"); // nobody would hear it
  }

  /** Takes in what changes the earlier turns, which goes on after the call has ended. */
  #record(event) {
    switch (event.type) {
      case "input_audio_buffer.committed":
        this.#uncommitted = null;
        return this.#frames.onCommitted(this.#items.turnOf(event.item_id));
      case "conversation.item.input_audio_transcription.completed":
      case "conversation.item.input_audio_transcription.failed":
        return this.#transcripts.finish(event.item_id, event.transcript ?? "");
      case "conversation.item.added":
        this.#frames.onAdded(event.item.id);
        return this.#items.onAdded(event.item.id);
      case "conversation.item.deleted": // room for the last commit costs the chat nothing
        if (this.#frames.has(event.item_id)) return this.#frames.onDeleted(event.item_id, !this.#ended);
        return this.#ended || this.#items.onDeleted(event.item_id);
      case "error":
        this.#frames.onDeleted(event.error.event_id);
        if (event.error.event_id === LAST_COMMIT) this.#transcripts.finish(this.#uncommitted, "");
    }
  }

  #converse(event) {
    // What is still on its way of an interrupted reply is dropped.
    if (event.response_id && event.response_id !== this.#reply?.id) return;
    switch (event.type) {
      case "input_audio_buffer.speech_started":
        return this.#onSpeech(event.item_id);
      case "input_audio_buffer.speech_stopped":
        this.#speechEnd = this.#capture.timeOf(event.audio_end_ms - SPEECH_PAD_MS);
        return this.#page.onState("thinking");
      case "response.created":
        this.#reply = { id: event.response.id, turn: this.#page.history.add(new ReplyTurn()), seconds: 0 };
        return;
      case "response.output_text.delta":
        this.#items.track(event.item_id, this.#reply.turn);
        this.#page.onState("writing");
        return this.#reply.turn.write(event.delta);
      case "response.output_audio_transcript.delta":
        this.#items.track((this.#reply.itemId = event.item_id), this.#reply.turn);
        return this.#reply.turn.write(event.delta);
      case "response.output_audio.delta":
        this.#items.track((this.#reply.itemId = event.item_id), this.#reply.turn);
        return this.#play(event.delta);
      case "response.done":
        return this.#onDone(event.response);
      case "error":
        if (!this.#items.onError(event.error)) this.#page.onError(new Error(plainLiveError(event.error)));
    }
  }

  #onSpeech(itemId) {
    this.#cutReply("Interrupted");
    this.#transcripts.finish(this.#uncommitted, ""); // the server refused that turn
    const turn = this.#page.history.add(new SpokenTurn());
    this.#page.history.dropPrevious();
    this.#uncommitted = itemId;
    this.#transcripts.expect(itemId, turn);
    this.#items.track(itemId, turn);
    this.#page.onState("hearing");
  }

  #play(base64) {
    const { start, seconds } = this.#player.play(base64);
    if (!this.#reply.seconds) {
      const wait = start + (this.#player.context.outputLatency ?? 0) - this.#speechEnd;
      this.#reply.turn.remark("note", `First sound ${wait.toFixed(2)} s after you finished`);
      this.#page.onState("speaking");
    }
    this.#reply.seconds += seconds;
  }

  async #onDone({ id, status, status_details }) {
    const reply = this.#reply;
    if (id !== reply?.id || status === "cancelled") return; // only the user's speech cancels, and that ends the reply
    reply.turn.finish();
    if (status === "incomplete") reply.turn.remark("note", "Cut short at a length limit");
    if (status === "failed") {
      this.#page.onError(new Error(`The reply failed. ${plainLiveError({ message: "", ...status_details?.error })}`));
    }
    await this.#player.ended;
    if (reply !== this.#reply) return;
    this.#closeReply();
    this.#page.onState("listening");
  }

  /** Silences the running reply, and tells the server how much of it was heard. */
  #cutReply(remark) {
    if (!this.#reply) return;
    const { itemId, seconds, turn } = this.#reply;
    const heardMs = Math.max(0, Math.floor((seconds - this.#player.stop()) * 1000));
    if (itemId) this.#send("conversation.item.truncate", { item_id: itemId, content_index: 0, audio_end_ms: heardMs });
    turn.remark("note", heardMs ? `${remark} after ${(heardMs / 1000).toFixed(1)} s` : remark);
    this.#closeReply();
  }

  #closeReply() {
    const { turn, seconds } = this.#reply;
    this.#reply = null;
    turn.finish();
    if (!seconds && !turn.text.trim()) this.#page.history.remove(turn);
  }
}
