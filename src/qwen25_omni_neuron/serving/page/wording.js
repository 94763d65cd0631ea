// Rewords the server's errors and warnings, which are written for programmers, for someone at the page.

const PLACE = / ?(?:at )?(?:messages\[(\d+)\]|item)\.content\[(\d+)\]/g;
const TOO_MUCH = {
  context_length_exceeded: "This message is too long for the model. Shorten it, or send fewer or shorter files.",
  body_too_large: "This message is too large for the server. Send fewer or smaller files.",
};
const TOO_LONG = "That was too long for the model. Say it in shorter parts.";
const LIVE_ERRORS = {
  context_length_exceeded: TOO_LONG,
  limit_exceeded: TOO_LONG,
  session_idle: "The call ended because nobody spoke for a while. Press Live to go on.",
  session_expired: "The call reached the longest that this server allows. Press Live to go on.",
  server_stopping: "The call ended because the server is stopping. Press Live once it is back.",
  too_many_sessions: "The server has no room for another call. Try again shortly.",
};
// A warning has no code, so these go by its words.
const REWORDINGS = [
  [/^The transcript is cut in .*/, "The transcript may be incomplete."],
  [/, not \d+x\d+, to fit the largest vision bucket of [\d,]+ patches/, ", the most that this server takes"],
  [/^To fit the context/, "To fit the model's memory"],
  [/It does not fit the context/, "It does not fit the model's memory"],
  [/reached max_speech_tokens, which is [\d,]+, or ([\d.]+ s)\. Give a higher one/, "reached its limit of $1"],
];
// A sentence about what the page's user cannot change: an option, which has an underscore, a flag, or the build.
const ADVICE = /[a-z]_[a-z]| --[a-z]|\bcompile\b|\bseed\b/i;

/** The `fileAt` for a chat request of these turns. */
export function filesOf(turns) {
  return (turn, part) => turns[turn]?.files[part];
}

/** Rewords an error about the chat's `turns`. It gains `file` if one is at fault. */
export function plainError(error, turns) {
  const fileAt = filesOf(turns);
  const [place] = error.message.matchAll(PLACE);
  if (place) error.file = fileAt(place[1], place[2]);
  if (error.full) error.message = "This conversation has no room for your message.";
  else error.message = TOO_MUCH[error.code] ?? plainWarning(error.message, fileAt);
  return error;
}

/** Rewords the `error` of a live conversation's event. */
export function plainLiveError({ code, message }) {
  return LIVE_ERRORS[code] ?? plainWarning(message);
}

/** Rewords a warning. `fileAt(turn, part)` gives the file at a place in the request, if it is known. */
export function plainWarning(warning, fileAt) {
  const reworded = REWORDINGS.reduce((text, [jargon, plain]) => text.replace(jargon, plain), warning);
  const sentences = reworded.split(/(?<=\.) /).filter((sentence, index) => !index || !ADVICE.test(sentence));
  return sentences.join(" ").replace(PLACE, (place, turn, part) => {
    const file = fileAt?.(turn, part);
    return file ? ` “${file.name}”` : "";
  });
}
