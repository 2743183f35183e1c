// Formatting of numbers, times, item fields and terminal output.

const NUMBER_FORMAT = new Intl.NumberFormat("en");
const DATE_TIME_FORMAT = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });
const DATE_FORMAT = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric" });
const ESCAPE_SEQUENCE = /\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\))/g;

export const formatNumber = (value) => NUMBER_FORMAT.format(value);
export const formatCount = (value, noun) => `${formatNumber(value)} ${noun}${value === 1 ? "" : "s"}`;
export const formatDateTime = (epochSeconds) => DATE_TIME_FORMAT.format(epochSeconds * 1000);
export const getBaseName = (path) => path.slice(path.lastIndexOf("/") + 1);

export function formatSize(bytes) {
  const power = Math.min(Math.floor(Math.log10(bytes || 1) / 3), 3);
  return power ? `${(bytes / 1000 ** power).toFixed(1)} ${" kMG"[power]}B` : `${bytes} B`;
}

export function formatDuration(seconds) {
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 60) return `${Number(seconds.toFixed(1))} s`;
  const minutes = Math.floor(seconds / 60);
  return minutes < 60
    ? `${minutes} min ${Math.floor(seconds % 60)} s`
    : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

export function formatAge(epochSeconds) {
  const minutes = Math.floor((Date.now() / 1000 - epochSeconds) / 60);
  if (minutes < 1) return "now";
  if (minutes < 60) return `${minutes} min`;
  return minutes < 24 * 60 ? `${Math.floor(minutes / 60)} h` : DATE_FORMAT.format(epochSeconds * 1000);
}

export const formatType = (type) => type.replaceAll("_", " ");

/** Formats an item's fields as `name: value` lines, omitting null values and the fields that all items have. */
export function formatFields({ type, id, call_id, status, isStreaming, ...fields }) {
  return Object.entries(fields)
    .filter(([, value]) => value !== null && value !== undefined)
    .map(([name, value]) => `${name}: ${typeof value === "string" ? value : JSON.stringify(value)}`)
    .join("\n");
}

/** Removes escape sequences, and text that a carriage return overwrites, as in a progress bar. */
export function formatTerminalText(text) {
  const lines = text.replace(ESCAPE_SEQUENCE, "").trimEnd().split("\n");
  return lines.map((line) => line.split("\r").findLast(Boolean) ?? "").join("\n");
}

/** Splits `text` at commas and whitespace. */
export const splitWords = (text) => text.split(/[\s,]+/).filter(Boolean);
