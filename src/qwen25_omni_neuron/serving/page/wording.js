// Rewords the server's errors and warnings, which are written for programmers, for someone at the page.

const PLACE = /(?:at )?messages\[(\d+)\]\.content\[(\d+)\]/g;
const TOO_MUCH = {
  context_length_exceeded: "This message is too long for the model. Shorten it, or send fewer or shorter files.",
  body_too_large: "This message is too large for the server. Send fewer or smaller files.",
};

/** Rewords an error about `turns`. It gains `file` if one is at fault, and `full` if a new chat may help. */
export function plainError(error, turns) {
  if (error.code in TOO_MUCH) {
    error.full = turns.some((turn) => turn.reply);
    error.message = error.full ? "This conversation has no room for your message." : TOO_MUCH[error.code];
    return error;
  }
  const [place] = error.message.matchAll(PLACE);
  if (place) error.file = fileAt(turns, place[1], place[2]);
  return Object.assign(error, { message: withFileNames(error.message, turns) });
}

/** Rewords a warning about `turns`, without the closing advice on options that the page does not have. */
export function plainWarning(warning, turns) {
  return withFileNames(warning.replace(/(?<=\.) [^.]*\b(max_model_len|max_pixels)\b[^.]*\.$/, ""), turns);
}

function withFileNames(text, turns) {
  return text.replace(PLACE, (place, turn, part) => {
    const file = fileAt(turns, turn, part);
    return file ? `“${file.name}”` : place;
  });
}

function fileAt(turns, turn, part) {
  return turns[turn]?.message?.files[part];
}
