// The dialog that shows a file as an image, a table or text.

import { downloadFile, getExtension, isImage, loadImage, readPrefix } from "./content.js";
import { parseDelimited } from "./delimited.js";
import { openDialog } from "./dialogs.js";
import { createTable, h, setChildren } from "./dom.js";
import { formatNumber, formatSize } from "./format.js";
import { createIcon } from "./icons.js";
import { renderMarkdown } from "./markdown.js";

const MAX_TEXT_BYTES = 500_000;
const MAX_ROWS = 500;
const MAX_COLUMNS = 100;

export async function openPreview(file) {
  const body = h("div.preview", { tabindex: 0 }, h("p.empty", "Loading…"));
  const actions = h("button", { onclick: () => downloadFile(file) }, createIcon("download"), "Download");
  openDialog(file.name, body, { actions, isWide: true });
  setChildren(
    body,
    await (isImage(file) ? loadImage(file) : loadText(file)).catch((error) => h("p.empty", error.message)),
  );
}

async function loadText(file) {
  const { bytes, isComplete } = await readPrefix(file, MAX_TEXT_BYTES);
  const text = await bytes.text();
  if (!text) throw new Error("This file is empty.");
  if (text.includes("\0"))
    throw new Error("This file is not UTF-8 text, so it has no preview. Download it to open it.");
  const extension = getExtension(file);
  const truncationNote = !isComplete && h("p.empty", `Only the first ${formatSize(MAX_TEXT_BYTES)} were read.`);
  if (extension === "csv" || extension === "tsv") return [renderDelimited(text), truncationNote];
  return [extension === "md" ? h("div.prose", renderMarkdown(text)) : h("pre", text), truncationNote];
}

function renderDelimited(text) {
  const rows = parseDelimited(text, MAX_ROWS + 2);
  const [head = [], ...body] = rows.slice(0, MAX_ROWS + 1).map((row) => row.slice(0, MAX_COLUMNS));
  return [
    createTable(head, body),
    rows.length > MAX_ROWS + 1 && h("p.empty", `The first ${formatNumber(MAX_ROWS)} rows are shown.`),
    rows.some((row) => row.length > MAX_COLUMNS) && h("p.empty", `The first ${MAX_COLUMNS} columns are shown.`),
  ];
}
