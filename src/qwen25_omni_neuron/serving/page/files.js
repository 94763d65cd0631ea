// What kind a file is, and how it is sent.

// For files that some systems give no media type.
const ENDINGS = { image: /\.(heic|heif|avif)$/i, audio: /\.(opus|amr|caf|aiff?|wma)$/i, video: /\.(mkv|flv)$/i };

export function kindOf(file) {
  return Object.keys(ENDINGS).find((kind) => file.type.startsWith(`${kind}/`) || ENDINGS[kind].test(file.name));
}

/** How many bytes of files fit in a request of this size. Base64 takes four bytes for every three. */
export function roomForFiles(bodyBytes) {
  return (bodyBytes * 3) / 4;
}

/** A message as the content of a chat turn: its files in order, then its text. */
export async function contentOf({ text, files }) {
  const parts = await Promise.all(files.map(partOf));
  return text.trim() ? [...parts, { type: "text", text }] : parts;
}

async function partOf(file) {
  const type = `${kindOf(file)}_url`;
  return { type, [type]: { url: await dataUrlOf(file) } };
}

export function bytesOf(base64) {
  return Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
}

export function dataUrlOf(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => {
      reject(Object.assign(new Error(`${file.name} cannot be read. Remove it and attach it again.`), { file }));
    };
    reader.readAsDataURL(file);
  });
}
