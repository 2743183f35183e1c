// A paginated API list that can be refreshed and extended.

import * as api from "./api.js";
import { h, setChildren } from "./dom.js";

const PAGE_SIZE = 100;

/** Creates a list. `render(entries)` runs when the entries change. An error is shown above the previous entries. */
export function createListing(url, render, emptyText) {
  let pageCount = 1;
  let renderedState = null;
  let requestCount = 0;
  const errorMessage = h("p.error-message", { hidden: true });
  const body = h("div");
  const loadNextPage = () => refresh(pageCount + 1);
  const moreButton = h("button.borderless.load-more", { hidden: true, onclick: loadNextPage }, "Show more");

  async function fetchEntries() {
    const entries = [];
    let page = null;
    for (let index = 0; index < pageCount && page?.has_more !== false; index++) {
      const after = page ? api.buildPath`&after=${page.last_id}` : "";
      page = await api.get(`${url}${url.includes("?") ? "&" : "?"}limit=${PAGE_SIZE}${after}`);
      entries.push(...page.data);
    }
    return { entries, hasMore: page.has_more };
  }

  async function refresh(requestedPageCount = pageCount) {
    pageCount = requestedPageCount;
    const requestId = ++requestCount;
    const { entries, hasMore, message } = await fetchEntries().catch((error) => error);
    if (requestId !== requestCount) return;
    errorMessage.hidden = Boolean(entries);
    errorMessage.textContent = message ?? "";
    if (!entries) return;
    moreButton.hidden = !hasMore;
    // Include the minute, so that relative times are updated.
    const state = JSON.stringify([entries, new Date().getMinutes()]);
    if (state !== renderedState)
      preserveFocus(body, () => setChildren(body, entries.length ? render(entries) : h("p.empty", emptyText)));
    renderedState = state;
  }

  return { element: h("div.listing", errorMessage, body, moreButton), refresh: () => refresh() };
}

/** Calls `refresh` now, and then every `intervalMs` while the page is visible. */
export function startPolling(refresh, intervalMs, signal) {
  const timer = setInterval(() => document.hidden || refresh(), intervalMs);
  signal?.addEventListener("abort", () => clearInterval(timer));
  refresh();
}

function preserveFocus(element, render) {
  const listControls = () => [...element.querySelectorAll("a, button")];
  const getName = (control) => control.href ?? control.ariaLabel ?? control.textContent;
  const focused = listControls().find((control) => control === document.activeElement);
  render();
  const replacement = focused && listControls().find((control) => getName(control) === getName(focused));
  replacement?.focus({ preventScroll: true });
}
