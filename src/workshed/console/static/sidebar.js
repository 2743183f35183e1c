// The sidebar: navigation links and the project's runs.

import * as api from "./api.js";
import { h, markCurrentLink } from "./dom.js";
import { formatAge } from "./format.js";
import { createIcon, createIconButton, createLogo } from "./icons.js";
import { createListing, startPolling } from "./listing.js";
import { switchTheme } from "./theme.js";
import { STATUSES } from "./turn.js";

const REFRESH_INTERVAL_MS = 5000;
const KEY_OFFSETS = { ArrowUp: -1, ArrowDown: 1 };

export function createSidebar() {
  const runs = createListing("responses?brief=true", renderThreads, "No runs yet.");
  const createLink = (href, name, label) => h("a.nav-link", { href }, createIcon(name), label);
  const element = h(
    "nav.sidebar",
    { onkeydown: moveFocus },
    h("div.brand", createLogo(), "Workshed"),
    createLink("#/", "plus", "New task"),
    createLink("#/skills", "skill", "Skills"),
    createLink("#/containers", "container", "Containers"),
    h("h2", "Runs"),
    h("div.runs", runs.element),
    h(
      "footer",
      createIconButton("theme", "Switch between light and dark", switchTheme),
      createIconButton("signOut", "Sign out", api.signOut),
    ),
  );
  const listLinks = () => [...element.querySelectorAll("a")];

  function moveFocus(event) {
    if (!KEY_OFFSETS[event.key]) return;
    event.preventDefault();
    listLinks()[listLinks().indexOf(event.target) + KEY_OFFSETS[event.key]]?.focus();
  }

  function refresh() {
    markCurrentLink(listLinks(), isCurrent);
    return runs.refresh();
  }

  startPolling(runs.refresh, REFRESH_INTERVAL_MS);
  return { element, refresh };
}

const isCurrent = (link) => link.hash === (location.hash || "#/");

/** Renders one link for each chain of responses. It opens the newest, and has the title of the oldest listed. */
function renderThreads(responses) {
  const titles = new Map();
  for (const { id, title, previous_response_id } of responses.toReversed()) {
    titles.set(id, titles.get(previous_response_id) || title);
  }
  const continuedIds = new Set(responses.map((response) => response.previous_response_id));
  const links = responses
    .filter(({ id }) => !continuedIds.has(id))
    .map((response) => renderEntry(response, titles.get(response.id)));
  markCurrentLink(links, isCurrent);
  // The list is a single tab stop, and the arrow keys move within it.
  for (const link of links.slice(1)) link.tabIndex = -1;
  return links;
}

function renderEntry({ id, status, created_at }, title) {
  const [tone, label] = STATUSES[status];
  return h(
    "a.nav-link",
    { href: api.buildPath`#/runs/${id}`, title },
    h("span.state", { "data-tone": tone, role: "img", "aria-label": label }),
    h("span.name", title || "Untitled"),
    h("span.secondary", formatAge(created_at)),
  );
}
