// Connects the controls.

import { modelCard, useKey } from "./api.js";
import { Conversation } from "./conversation.js";
import { Draft } from "./draft.js";
import { holdToTalk } from "./microphone.js";
import { follow } from "./view.js";

const RETRY_MS = 2000;
const $ = (id) => document.getElementById(id);
const draft = new Draft($("text"), $("attachments"));
const conversation = new Conversation($("log"));
let running = Promise.resolve();

function showError(error) {
  const needsKey = error?.status === 401;
  $("error").textContent = error && !needsKey ? error.message : "";
  if (!needsKey) return;
  if ($("key").value) $("error").textContent = "The server did not accept that key.";
  $("key-form").hidden = false;
  $("key").focus();
  $("key").select();
}

async function connect(retrying = false) {
  try {
    const { id, voices } = await modelCard();
    $("model").textContent = id;
    $("voice").replaceChildren(...voices.map((voice) => new Option(voice)), new Option("Text only", ""));
    if (retrying || !$("key-form").hidden) showError(null);
    if (!$("key-form").hidden) $("text").focus();
    $("key-form").hidden = true;
  } catch (error) {
    $("model").textContent = "Not connected";
    showError(error);
    if (!error.status || error.status >= 500) setTimeout(connect, RETRY_MS, true);
  }
}

/** Stops the reply under way, and runs `step` once that has been put away. */
function interruptWith(step) {
  conversation.stop();
  running = running.then(step);
}

function send() {
  if (draft.empty) return;
  if ($("voice").value) conversation.player.wake();
  const message = draft.take();
  interruptWith(async () => {
    showError(null);
    $("stop").hidden = false;
    if (!(await conversation.ask(message, $("voice").value).catch(showError))) draft.putBack(message);
    if (document.activeElement === $("stop")) $("text").focus();
    $("stop").hidden = true;
  });
}

function attach(files) {
  try {
    draft.attach([...files]);
    showError(null);
  } catch (error) {
    showError(error);
  }
}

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
  useKey($("key").value.trim());
  connect();
};
$("stop").onclick = () => conversation.stop();
addEventListener("keydown", (event) => event.key === "Escape" && !event.isComposing && conversation.stop());
$("new").onclick = () =>
  interruptWith(() => {
    conversation.clear();
    showError(null);
    $("text").focus();
  });

$("attach").onclick = () => $("files").click();
$("files").onchange = () => {
  attach($("files").files);
  $("files").value = ""; // so that the same file can be chosen again
};
$("text").onpaste = ({ clipboardData }) => clipboardData.files.length && attach(clipboardData.files);
for (const type of ["dragover", "dragleave", "drop"]) {
  addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    document.body.classList.toggle("dropping", type === "dragover");
    if (type === "drop") attach(event.dataTransfer.files);
  });
}

holdToTalk($("talk"), {
  onPress: () => conversation.stop(), // or the microphone would hear the reply
  onRecording: (file) => {
    attach([file]);
    send();
  },
  onError: showError,
});
follow($("scroller"), $("log"));
connect();
