// The page that starts a new task.

import { createComposer } from "./composer.js";
import { h } from "./dom.js";
import { createTitleBar } from "./page.js";

export function createHomePage() {
  return h(
    "div.page",
    createTitleBar("New task"),
    h(
      "div.home",
      h("h2", "What needs doing?"),
      h("p", "The model gets a container with your files and a shell. It has no network unless you allow domains."),
      createComposer().element,
    ),
  );
}
