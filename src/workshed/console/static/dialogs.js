// Modal dialogs, the file picker and error toasts.

import { h } from "./dom.js";
import { createIconButton } from "./icons.js";

const TOAST_DURATION_MS = 10_000;

export function openDialog(title, content, { actions, isWide } = {}) {
  const closeButton = createIconButton("close", "Close", () => dialog.close());
  const dialog = h(
    isWide ? "dialog.wide" : "dialog",
    { "aria-label": title, onclose: () => dialog.remove(), closedby: "any" },
    h("header", h("h2", title), actions, closeButton),
    h("div.content", content),
  );
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

/** Resolves to true if the user confirms. */
export function confirmDelete(subject, consequence) {
  const dialog = openDialog(`Delete ${subject}?`, [
    h("p", consequence),
    h(
      "div.buttons",
      h("button", { autofocus: true, onclick: () => dialog.close() }, "Keep"),
      h("button.danger", { onclick: () => dialog.close("yes") }, "Delete"),
    ),
  ]);
  return new Promise((resolve) => dialog.addEventListener("close", () => resolve(dialog.returnValue === "yes")));
}

/** Resolves to the selected files, or to an empty array if the user cancels. */
export function chooseFiles(attributes) {
  const input = h("input", { type: "file", ...attributes });
  input.click();
  return new Promise((resolve) => (input.onchange = input.oncancel = () => resolve([...input.files])));
}

export function showToast(message) {
  document.querySelector(".toast")?.remove();
  const closeButton = createIconButton("close", "Dismiss", () => toast.remove());
  const toast = h("div.toast", { role: "alert" }, h("span", message), closeButton);
  // A modal dialog covers every element outside it.
  (document.querySelector("dialog[open]") ?? document.body).append(toast);
  setTimeout(() => toast.remove(), TOAST_DURATION_MS);
}
