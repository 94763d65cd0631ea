// Opens the microphone or the camera, and says in plain words why it cannot.

const PROBLEMS = {
  NotAllowedError: (name) => `The ${name} is blocked. Allow it in this site's settings, then try again.`,
  NotFoundError: (name) => `No ${name} was found. Connect one, then try again.`,
  NotReadableError: (name) => `The ${name} cannot be started. Close other programs that use it, then try again.`,
};

/** Returns the stream of a device or a "screen", until `signal` aborts. `onLost` gets an error if it is unplugged. */
export async function openDevice(name, constraints, signal, onLost) {
  if (!navigator.mediaDevices) throw new Error(`Browsers give the ${name} only to localhost or HTTPS pages.`);
  const request = name === "screen" ? "getDisplayMedia" : "getUserMedia";
  const stream = await navigator.mediaDevices[request](constraints).catch((error) => {
    if (name === "screen" && error.name === "NotAllowedError") throw new Error("The screen was not shared.");
    throw new Error(PROBLEMS[error.name]?.(name) ?? error.message);
  });
  const [track] = stream.getTracks();
  track.onended = () => onLost?.(new Error(`The ${name} was disconnected.`));
  signal.addEventListener("abort", () => track.stop());
  if (signal.aborted) track.stop(); // while the browser was asking for permission
  signal.throwIfAborted();
  return stream;
}
