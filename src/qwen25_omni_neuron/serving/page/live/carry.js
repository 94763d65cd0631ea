// Turns a typed message's files into parts that a live conversation takes.

import { maxBodyBytes } from "../api.js";
import { dataUrlOf, kindOf, roomForFiles } from "../files.js";
import { RATE } from "../player.js";
import { scaledCopy } from "./camera.js";

const MAX_EVENT_BYTES = 16 * 2 ** 20;
const ENVELOPE_BYTES = 1024; // the event around a file
const LONG_SIDE = 2048; // of a picture that is too large to send, which is more than a call keeps by default
const UNREADABLE = "this browser cannot read it";
export const TOO_LONG = "it is too long";

/** Returns the file as a part. Otherwise it throws an error with the `reason`, as the end of a sentence. */
export async function partOf(file) {
  const kind = kindOf(file);
  if (kind === "video") throw refusal("a call takes no video");
  const room = roomForFiles(Math.min(MAX_EVENT_BYTES, maxBodyBytes) - ENVELOPE_BYTES);
  try {
    return await (kind === "image" ? imagePart : soundPart)(file, room);
  } catch (error) {
    throw error.reason ? error : refusal(UNREADABLE);
  }
}

async function imagePart(file, room) {
  if (file.size <= room) return { type: "input_image", image_url: await dataUrlOf(file) };
  const picture = await createImageBitmap(file);
  const url = scaledCopy(picture, picture.width, picture.height, LONG_SIDE).toDataURL("image/jpeg", 0.9);
  if (roomForFiles(url.length) > room) throw refusal("it is too large");
  return { type: "input_image", image_url: url };
}

async function soundPart(file, room) {
  const sound = await new OfflineAudioContext(1, 1, RATE).decodeAudioData(await file.arrayBuffer());
  if (sound.length * Int16Array.BYTES_PER_ELEMENT > room) throw refusal(TOO_LONG);
  const samples = new Int16Array(monoOf(sound).map((sample) => Math.max(-1, Math.min(1, sample)) * 32767));
  return { type: "input_audio", audio: (await dataUrlOf(new Blob([samples]))).split(",")[1] };
}

/** The mean of the channels, or the first if they are opposed and would cancel. */
function monoOf(sound) {
  const channels = Array.from({ length: sound.numberOfChannels }, (_, index) => sound.getChannelData(index));
  const mean = channels[0].map((_, at) => channels.reduce((sum, each) => sum + each[at], 0) / channels.length);
  const energy = (samples) => samples.reduce((sum, sample) => sum + sample ** 2, 0);
  return energy(mean) < energy(channels[0]) / 100 ? channels[0] : mean;
}

function refusal(reason) {
  return Object.assign(new Error(reason), { reason });
}
