// Connects the controls.

import { maxBodyBytes, modelCard, useKey } from "./api.js";
import { Conversation } from "./conversation.js";
import { $, element } from "./dom.js";
import { Draft } from "./draft.js";
import { roomForFiles } from "./files.js";
import { LivePanel } from "./live/panel.js";
import { holdToTalk } from "./microphone.js";
import { follow } from "./view.js";

const RETRY_MS = 2000;
const draft = new Draft($("text"), $("attachments"), onRemove);
const conversation = new Conversation($("log"));
const live = new LivePanel(conversation, showError);
let shown = null; // the error above the message box
let retry;

function showError(error) {
  shown = error;
  $("error").textContent = error?.message ?? "";
  if (error?.full) $("error").append(element("button", { type: "button", onclick: newChat }, "Start a new chat"));
  if (error?.status === 401) askForKey();
  if (error?.down) connectLater();
}

function askForKey() {
  $("error").textContent = $("key").value ? "The server did not accept that key." : "";
  $("key-form").hidden = false;
  $("key").focus();
  $("key").select();
}

/** Reads the model's card, with the key in the key's field, and tells whether that worked. */
async function connect() {
  useKey($("key").value.trim());
  try {
    const { id, voices } = await modelCard();
    $("model").textContent = id;
    showVoices(voices);
    if (shown?.down || shown?.status === 401) showError(null);
    if (!$("key-form").hidden) $("text").focus();
    $("key-form").hidden = true;
    return true;
  } catch (error) {
    $("model").textContent = "Not connected";
    if (error.status >= 500) error.down = true;
    showError(error);
    return false;
  }
}

function connectLater() {
  clearTimeout(retry);
  retry = setTimeout(connect, RETRY_MS);
}

function showVoices(voices) {
  const chosen = $("voice").hidden ? null : $("voice").value;
  $("voice").replaceChildren(...voices.map((voice) => new Option(voice)), new Option("Text only", ""));
  if (chosen === "" || voices.includes(chosen)) $("voice").value = chosen;
  $("voice").hidden = false;
}

async function send() {
  if ($("voice").hidden || $("voice").value) conversation.player.wake();
  if (!$("key-form").hidden) {
    showError(null); // it was about an earlier key
    if (!(await connect())) return takeBack();
  }
  if (draft.empty) return;
  showError(null);
  $("stop").hidden = false;
  try {
    await conversation.ask(draft.take(), $("voice").value);
  } catch (error) {
    takeBack();
    showError(error);
  }
  if (conversation.busy) return; // with a later message
  if (document.activeElement === $("stop")) $("text").focus();
  $("stop").hidden = true;
}

/** Moves the messages that have no reply, and none on its way, back into the box. */
function takeBack() {
  draft.putBack(conversation.takeBack());
}

async function goLive() {
  const connected = $("key-form").hidden && !$("voice").hidden;
  if (!connected && !(await connect())) return;
  cancelRecording();
  stop();
  showError(null);
  live.start($("voice").value);
}

function stop() {
  live.end();
  conversation.stop();
  takeBack();
}

function newChat() {
  stop();
  conversation.clear();
  if (!shown?.down) showError(null);
  $("text").focus();
}

/** Tells whether all of the files were attached. */
function attach(files) {
  try {
    draft.attach([...files], roomForFiles(maxBodyBytes));
    if (!shown?.down) showError(null);
    return true;
  } catch (error) {
    showError(error);
    return false;
  }
}

function onRemove(file) {
  if (shown?.file ? shown.file === file : !shown?.down) showError(null);
}

const cancelRecording = holdToTalk($("talk"), {
  onPress: () => conversation.stop(), // or the microphone would hear the reply
  onRecording: (file) => (attach([file]) ? send() : takeBack()),
  onError: (error) => {
    takeBack();
    showError(error);
  },
});

$("composer").onsubmit = (event) => {
  event.preventDefault();
  send();
};
$("text").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
};
$("key-form").onsubmit = (event) => {
  event.preventDefault();
  connect();
};
$("live").onclick = goLive;
$("stop").onclick = stop;
addEventListener("keydown", (event) => {
  if (event.key !== "Escape" || event.isComposing) return;
  cancelRecording();
  stop();
});
$("new").onclick = newChat;

$("attach").onclick = () => $("files").click();
$("files").onchange = () => {
  attach($("files").files);
  $("files").value = ""; // so that the same file can be chosen again
};
$("text").onpaste = ({ clipboardData }) => {
  if (clipboardData.files.length) attach(clipboardData.files);
};
for (const type of ["dragover", "dragleave", "drop"]) {
  addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    if (live.open) return; // the message box is hidden
    document.body.classList.toggle("dropping", type === "dragover");
    if (type === "drop") attach(event.dataTransfer.files);
  });
}

follow($("scroller"), $("log"));
connect();
