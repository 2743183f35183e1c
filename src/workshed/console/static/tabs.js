import { h, setChildren } from "./dom.js";

const KEY_OFFSETS = { ArrowLeft: -1, ArrowRight: 1 };

/** Creates tabs. `panels` maps names to `{element, refresh}`. Only the selected panel is refreshed. */
export function createTabs(panels, initialName, onselect = () => {}) {
  const names = Object.keys(panels);
  const buttons = names.map((name) =>
    h("button", { role: "tab", onclick: () => selectTab(name), onkeydown: moveFocus }, name),
  );
  const body = h("div.panel", { role: "tabpanel" });
  let current;

  function showPanel(name) {
    current = body.ariaLabel = name;
    for (const button of buttons) {
      button.ariaSelected = button.textContent === name;
      button.tabIndex = button.textContent === name ? 0 : -1;
    }
    setChildren(body, panels[name].element);
  }

  function selectTab(name) {
    showPanel(name);
    onselect(name);
    panels[name].refresh();
  }

  function moveFocus({ key }) {
    if (!KEY_OFFSETS[key]) return;
    const next = buttons.at((names.indexOf(current) + KEY_OFFSETS[key]) % names.length);
    next.focus();
    next.click();
  }

  showPanel(names.includes(initialName) ? initialName : names[0]);
  return { element: [h("div.tabs", { role: "tablist" }, buttons), body], refresh: () => panels[current].refresh() };
}
