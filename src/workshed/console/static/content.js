// Fetches file contents. No URL created here can be opened as a document of this origin.

import * as api from "./api.js";
import { h } from "./dom.js";
import { formatSize, getBaseName } from "./format.js";

const MAX_IMAGE_BYTES = 20e6;
const OBJECT_URL_LIFETIME_MS = 30_000;
const IMAGE_TYPES = new Map(
  Object.entries({ png: "png", jpg: "jpeg", jpeg: "jpeg", gif: "gif", webp: "webp", avif: "avif", svg: "svg+xml" }),
);

export function getContainerFile(containerId, id, name) {
  return { name, url: api.buildPath`containers/${containerId}/files/${id}/content` };
}

export const getExtension = ({ name }) => name.slice(name.lastIndexOf(".") + 1).toLowerCase();
export const isImage = (file) => IMAGE_TYPES.has(getExtension(file));

export async function downloadFile({ name, url }) {
  const bytes = await (await api.request(url)).blob();
  const href = URL.createObjectURL(new Blob([bytes], { type: "application/octet-stream" }));
  h("a", { href, download: getBaseName(name) }).click();
  setTimeout(() => URL.revokeObjectURL(href), OBJECT_URL_LIFETIME_MS);
}

/** Reads the first `maxBytes` bytes of a file, and cancels the rest of the download. */
export async function readPrefix({ url }, maxBytes) {
  const reader = (await api.request(url)).body.getReader();
  const chunks = [];
  for (let length = 0, chunk; length <= maxBytes && !(chunk = await reader.read()).done; length += chunk.value.length) {
    chunks.push(chunk.value);
  }
  await reader.cancel();
  const bytes = new Blob(chunks);
  return { bytes: bytes.slice(0, maxBytes), isComplete: bytes.size <= maxBytes };
}

/** Creates an image element with a data URL. An SVG's blob URL would share this origin if opened in a tab. */
export async function loadImage(file) {
  const { bytes, isComplete } = await readPrefix(file, MAX_IMAGE_BYTES);
  if (!isComplete) throw new Error(`Images over ${formatSize(MAX_IMAGE_BYTES)} are not shown. Download it instead.`);
  const reader = new FileReader();
  reader.readAsDataURL(new Blob([bytes], { type: `image/${IMAGE_TYPES.get(getExtension(file))}` }));
  await new Promise((resolve) => (reader.onloadend = resolve));
  const element = h("img.image", { src: reader.result, alt: file.name });
  await element.decode().catch(() => Promise.reject(new Error("This file is not the image that its name says.")));
  return element;
}
