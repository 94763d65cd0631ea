// Connects the controls.

import { maxBodyBytes, modelCard, useKey } from "./api.js";
import { ignoreStrayClicks } from "./clicks.js";
import { Conversation } from "./conversation.js";
import { $, element } from "./dom.js";
import { Draft } from "./draft.js";
import { roomForFiles } from "./files.js";
import { watchServer } from "./health.js";
import { History } from "./history.js";
import { LivePanel } from "./live/panel.js";
import { resumeMarkdown } from "./markdown.js";
import { holdToTalk } from "./microphone.js";
import { clearNews, setNotice } from "./notices.js";
import { pauseMedia } from "./previews.js";
import { follow } from "./scrolling.js";
import { restoreAndKeep } from "./storage/restoring.js";
import { VoiceMenu } from "./voices.js";

const RETRY_MS = 2000;
const NO_ANSWER = "The server does not answer. The page will go on if it comes back.";
const draft = new Draft($("text"), $("attachments"), onRemove);
const voices = new VoiceMenu($("voice"));
const history = new History($("log"));
const conversation = new Conversation(history);
const live = new LivePanel(history, showError);
const restored = restoreAndKeep(history, draft, voices).then(() => {
  takeBack();
  offerUndo();
});
let connecting = false;
let shown = null; // the error above the message box
let retry;

function showError(error) {
  shown = error;
  $("error").textContent = error?.message ?? "";
  if (error?.full) {
    const choice = (label, onclick) => element("button", { type: "button", onclick }, label);
    $("error").append(choice("Forget the oldest turns", () => send(true)), choice("Start a new chat", newChat));
  }
  if (error?.file) draft.markBroken(error.file);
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
  connecting = true;
  try {
    const card = await modelCard();
    $("model").textContent = card.id;
    voices.show(card.voices);
    resumeMarkdown();
    if (shown?.down || shown?.status === 401) showError(null);
    if (!$("key-form").hidden) $("text").focus();
    $("key-form").hidden = true;
    return true;
  } catch (error) {
    $("model").textContent = "Not connected";
    if (error.status >= 500) error.down = true;
    showError(error);
    return false;
  } finally {
    connecting = false;
  }
}

function connectLater() {
  clearTimeout(retry);
  retry = setTimeout(connect, RETRY_MS);
}

function onServerChange(answers) {
  setNotice("server", answers ? null : NO_ANSWER);
  live.showWhetherServerAnswers(answers);
  if (answers) resumeMarkdown();
}

/** Sends the draft. With `makeRoom`, the oldest turns are forgotten until it fits. */
async function send(makeRoom = false) {
  if ($("voice").hidden || $("voice").value) conversation.player.wake();
  await restored;
  if (!$("key-form").hidden) {
    showError(null); // it was about an earlier key
    if (!(await connect())) return takeBack();
  }
  if (draft.empty) return;
  showError(null);
  clearNews();
  $("stop").hidden = false;
  try {
    await conversation.ask(draft.take(), $("voice").value, makeRoom);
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
  await restored;
  cancelRecording();
  stop();
  pauseMedia($("log")); // or the microphone would hear it
  clearNews();
  showError(null);
  live.start($("voice").value);
}

function stop() {
  live.end();
  conversation.stop();
  takeBack();
}

async function newChat() {
  await restored;
  stop();
  history.startAnew();
  onOtherChat();
}

function undoNewChat() {
  history.undo();
  onOtherChat();
}

function onOtherChat() {
  if (!shown?.down) showError(null);
  clearNews();
  $("text").focus();
}

function offerUndo() {
  $("undo").hidden = !history.canUndo;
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
  onPress: () => {
    conversation.stop(); // or the microphone would hear the reply
    pauseMedia($("log"));
  },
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
$("undo").onclick = undoNewChat;
new MutationObserver(offerUndo).observe($("log"), { childList: true });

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

ignoreStrayClicks();
follow($("scroller"), $("log"));
watchServer(() => connecting || conversation.busy || live.open, onServerChange);
connect();
