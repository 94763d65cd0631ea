// Hold to talk, by pointer or by keyboard. The microphone is open only while the button is held.

import { openDevice } from "./devices.js";

const SHORTEST_MS = 300;
const KEYS = [" ", "Enter"];

/** Wires the button, and returns a function that throws away the recording under way. */
export function holdToTalk(button, { onPress, onRecording, onError }) {
  const label = button.textContent;
  let release = null;
  let cancelled = false;

  async function press() {
    if (release) return;
    cancelled = false;
    onPress();
    try {
      const released = new Promise((resolve) => (release = resolve));
      const recording = record(released, () => {
        button.ariaPressed = "true";
        button.textContent = "Listening…";
      });
      const file = await recording;
      if (!cancelled) onRecording(file);
    } catch (error) {
      if (!cancelled) onError(error);
    } finally {
      release = null;
      button.ariaPressed = "false";
      button.textContent = label;
    }
  }

  button.addEventListener("pointerdown", (event) => {
    if (event.button !== 0) return;
    button.setPointerCapture(event.pointerId);
    press();
  });
  button.addEventListener("keydown", (event) => KEYS.includes(event.key) && !event.repeat && press());
  button.addEventListener("keyup", (event) => KEYS.includes(event.key) && release?.());
  for (const type of ["pointerup", "pointercancel", "blur"]) button.addEventListener(type, () => release?.());
  button.addEventListener("contextmenu", (event) => event.preventDefault()); // a long touch opens it
  return () => {
    cancelled = true;
    release?.();
  };
}

async function record(released, onListening) {
  const control = new AbortController();
  const stream = await openDevice("microphone", { audio: true }, control.signal);
  try {
    const recorder = new MediaRecorder(stream);
    const recorded = new Promise((resolve) => (recorder.ondataavailable = resolve));
    recorder.start();
    const started = performance.now();
    onListening();
    await released;
    recorder.stop();
    if (performance.now() - started < SHORTEST_MS) throw new Error("Keep the button held down while you talk.");
    const { data } = await recorded;
    return new File([data], "Recording", { type: data.type.split(";")[0] });
  } finally {
    control.abort();
  }
}
