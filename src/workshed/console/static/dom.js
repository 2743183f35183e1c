// DOM construction. A string child always becomes a text node: the console never parses HTML.

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";

/** Creates an element: `h("a.chip", {href, onclick}, "text", node)`. The attributes are optional. */
export function h(selector, ...rest) {
  return buildElement((tag) => document.createElement(tag), selector, rest);
}

export function svg(selector, ...rest) {
  return buildElement((tag) => document.createElementNS(SVG_NAMESPACE, tag), selector, rest);
}

export function setChildren(element, ...children) {
  element.replaceChildren();
  for (const child of children.flat(Infinity)) if (child) element.append(child);
  return element;
}

/** Sets the text only if it changed, which preserves the user's selection. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** Creates a table. Each of `rows` is an array of cells. */
export function createTable(headings, rows) {
  const createHeading = (heading) => h("th", { scope: "col" }, heading);
  const createCell = (cell) => h("td", cell);
  const createRow = (cells) => h("tr", cells.map(createCell));
  return h("table", h("thead", h("tr", headings.map(createHeading))), h("tbody", rows.map(createRow)));
}

/** Creates a definition list from an object, omitting terms with an empty value. */
export function createDefinitionList(values) {
  const createEntry = ([term, value]) => value && h("div", h("dt", term), h("dd", value));
  return h("dl.definitions", Object.entries(values).map(createEntry));
}

export const createBadge = (tone, label) => h("span.state", { "data-tone": tone }, label);

export function markCurrentLink(links, isCurrent) {
  for (const link of links) link.ariaCurrent = isCurrent(link) ? "page" : null;
}

function buildElement(createElement, selector, rest) {
  const [tag, ...classes] = selector.split(".");
  const element = createElement(tag);
  for (const name of classes) element.classList.add(name);
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (value === undefined || value === null || value === false) continue;
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else element.setAttribute(name, value === true ? "" : value);
  }
  return setChildren(element, rest);
}
