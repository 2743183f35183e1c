import { h, svg } from "./dom.js";

// SVG stroke paths on a 16 by 16 grid.
const PATHS = {
  attach: "M13 7.5 8.2 12.3a3.1 3.1 0 0 1-4.4-4.4l5-5a2.1 2.1 0 0 1 3 3l-5 5a1 1 0 0 1-1.5-1.5L9.7 5",
  close: "m4 4 8 8M12 4l-8 8",
  compact: "M2.5 8h11M8 1.5v4M6 3.5l2 2 2-2M8 14.5v-4M6 12.5l2-2 2 2",
  container: "m8 1.8 5.5 3v6.4l-5.5 3-5.5-3V4.8zM2.5 4.8l5.5 3 5.5-3M8 7.8v6.4",
  download: "M8 2v8M5 7l3 3 3-3M3 13.5h10",
  file: "M3.5 2h5.5l3.5 3.5V14h-9zM9 2v3.5h3.5",
  globe: "M8 2a6 6 0 1 0 0 12A6 6 0 0 0 8 2zM2 8h12M8 2c-3 3-3 9 0 12 3-3 3-9 0-12",
  signOut: "M6.5 2.5H3v11h3.5M7 8h6.5M11 5.5 13.5 8 11 10.5",
  menu: "M2.5 4h11M2.5 8h11M2.5 12h11",
  panel: "M2 3h12v10H2zM10 3v10",
  plus: "M8 3v10M3 8h10",
  send: "M8 13V3M4 7l4-4 4 4",
  skill: "M9 1.5 3.5 9H8l-1 5.5L12.5 7H8z",
  stop: "M4.5 4.5h7v7h-7z",
  theme: "M13.5 9.5a5.8 5.8 0 1 1-7-7 5 5 0 0 0 7 7z",
  trash: "M2.5 4.5h11M6 4.5v-2h4v2M4 4.5l.6 9h6.8l.6-9",
  upload: "M8 10V2M5 5l3-3 3 3M3 13.5h10",
};

export function createIcon(name) {
  return svg("svg.icon", { viewBox: "0 0 16 16", "aria-hidden": "true" }, svg("path", { d: PATHS[name] }));
}

export function createIconButton(name, label, onclick) {
  const attributes = { type: "button", title: label, "aria-label": label, onclick };
  return h("button.borderless.square", attributes, createIcon(name));
}

export function createLogo() {
  return h("img.logo", { src: "console/logo.svg", alt: "" });
}
