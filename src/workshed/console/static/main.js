// The entry point: signs in, and renders the page that the URL fragment selects.

import * as api from "./api.js";
import { createContainerPage, createContainersPage } from "./containers.js";
import { showToast } from "./dialogs.js";
import { h, setChildren } from "./dom.js";
import { createHomePage } from "./home.js";
import { createPlainPage } from "./page.js";
import { createSidebar } from "./sidebar.js";
import { createSignInPage } from "./sign-in.js";
import { createSkillsPage } from "./skills.js";
import { applyTheme } from "./theme.js";
import { createThreadPage } from "./thread.js";

const PAGES = [
  [/^#\/runs\/([\w-]+)$/, createThreadPage],
  [/^#\/containers\/([\w-]+)$/, createContainerPage],
  [/^#\/containers$/, createContainersPage],
  [/^#\/skills$/, createSkillsPage],
  [/^/, createHomePage],
];

const main = h("main");
let navigation = null;
let pageController = null;

async function renderRoute() {
  await signInFromUrl();
  if (!api.hasKey()) return setChildren(document.body, createSignInPage(renderRoute));
  if (!navigation) setChildren(document.body, (navigation = createSidebar()).element, main);
  pageController?.abort();
  const { signal } = (pageController = new AbortController());
  navigation.refresh();
  document.body.classList.remove("menu-open");
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();

  const [pattern, createPage] = PAGES.find(([pattern]) => pattern.test(location.hash));
  let page;
  try {
    page = await createPage({ id: pattern.exec(location.hash)[1], signal, onRunsChanged: navigation.refresh });
  } catch (error) {
    page = !signal.aborted && createPlainPage("Not available", null, h("p.error-message", error.message));
  }
  if (signal.aborted) return;
  setChildren(main, page);
  focusTaskField();
}

/** Signs in with `#key=...`. A fragment is never sent to a server, and it is removed from the address bar first. */
async function signInFromUrl() {
  if (!location.hash.startsWith("#key=")) return;
  const key = location.hash.slice("#key=".length);
  history.replaceState(null, "", location.pathname);
  try {
    await api.signIn(decodeURIComponent(key));
  } catch (error) {
    // Deferred until the next page has been rendered.
    setTimeout(showToast, 0, error.message);
  }
}

function focusTaskField() {
  main.querySelector("textarea")?.focus();
}

addEventListener("hashchange", renderRoute);
// Reports every failed action. An AbortError is expected: navigation aborts the previous page's requests.
addEventListener("unhandledrejection", (event) => {
  if (event.reason.name !== "AbortError") showToast(event.reason.message);
  if (event.reason.name === "AbortError" || event.reason instanceof api.ApiError) event.preventDefault();
});
addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.closest("input, textarea, dialog")) return;
  event.preventDefault();
  focusTaskField();
});
applyTheme();
renderRoute();
