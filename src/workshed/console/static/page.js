// The title bar and the layout that pages share.

import { h } from "./dom.js";
import { createIconButton } from "./icons.js";

export function createTitleBar(title, ...actions) {
  document.title = `${title} · Workshed`;
  const menu = createIconButton("menu", "Menu", () => document.body.classList.toggle("menu-open"));
  menu.classList.add("menu");
  return h("header.title-bar", menu, h("h1", title), actions);
}

export function createPlainPage(title, actions, ...content) {
  return h("div.page", createTitleBar(title, actions), h("div.scroller", h("div.page-content", content)));
}
