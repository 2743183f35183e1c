import { signIn } from "./api.js";
import { h } from "./dom.js";
import { createLogo } from "./icons.js";

/** Creates the API key form. `onSignedIn` is called when the server accepts a key. */
export function createSignInPage(onSignedIn) {
  const keyField = h("input", { type: "password", required: true, autofocus: true, autocomplete: "off" });
  const errorMessage = h("p.error-message", { role: "alert", hidden: true });

  function onsubmit(event) {
    event.preventDefault();
    signIn(keyField.value.trim()).then(onSignedIn, (error) => {
      errorMessage.textContent = error.message;
      errorMessage.hidden = false;
      keyField.select();
    });
  }

  return h(
    "form.sign-in",
    { onsubmit },
    h("h1.brand", createLogo(), "Workshed"),
    h("label.field", "API key", keyField),
    errorMessage,
    h("button.primary", "Sign in"),
    h(
      "small",
      "Use the server's own key, or one from “workshed keys create”. It stays in this browser until you sign out.",
    ),
  );
}
