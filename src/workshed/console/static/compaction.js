// The view of a compaction item. Expanding it fetches its content, which only the server can decrypt.

import * as api from "./api.js";
import { createDefinitionList, h, setChildren, setText } from "./dom.js";
import { formatFields, formatNumber, formatType } from "./format.js";
import { createIcon } from "./icons.js";
import { renderMarkdown } from "./markdown.js";
import { createCollapsibleView, joinText } from "./messages.js";

export function createCompactionView() {
  const [title, body] = [h("span"), h("div.compaction-state")];
  const element = h("details.compaction", { ontoggle: loadState }, h("summary", createIcon("compact"), title), body);
  let encryptedContent = null;

  async function loadState() {
    if (!element.open || !encryptedContent || body.firstChild) return;
    setChildren(body, renderState(await api.post("responses/compact/read", { encrypted_content: encryptedContent })));
  }

  function update(item) {
    encryptedContent = item.isStreaming ? null : item.encrypted_content;
    setText(title, item.isStreaming ? "Compacting the context…" : "Context compacted");
    loadState();
  }
  return { element, update };
}

function renderState({ summary, ledger, items, tokens_before, tokens_after }) {
  return [
    createDefinitionList({
      Tokens: `${formatNumber(tokens_before)} → ${formatNumber(tokens_after)}`,
      Files: ledger.files.join("\n"),
      Jobs: ledger.jobs.join("\n"),
      "Skills read": ledger.skills_read.join("\n"),
      "Notable lines": ledger.notable.join("\n"),
      "What was dropped": ledger.history,
    }),
    summary && [h("h3", "Summary"), h("div.prose", renderMarkdown(summary))],
    h("h3", "Items kept"),
    h("div.retained-items", items.map(renderRetainedItem)),
  ];
}

function renderRetainedItem(item) {
  const view = createCollapsibleView(item.role ?? formatType(item.type), getItemText);
  view.update(item);
  return view.element;
}

const isContentPart = (part) => /(text|image|file|refusal)$/.test(part?.type);

function getItemText(item) {
  if (item.type === "shell_call") return item.action.commands.join("\n");
  if (item.type === "shell_call_output") return item.output.map((entry) => entry.stdout + entry.stderr).join("\n");
  const content = item.summary ?? item.content ?? item.text ?? item.code ?? item.name ?? item.output;
  if (typeof content === "string") return content;
  return Array.isArray(content) && content.every(isContentPart) ? joinText(content) : formatFields(item);
}
