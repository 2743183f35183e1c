// The form that starts a task: its text, files, skills, domains and model.

import * as api from "./api.js";
import { chooseFiles, openDialog } from "./dialogs.js";
import { h, setChildren } from "./dom.js";
import { splitWords } from "./format.js";
import { createIcon, createIconButton } from "./icons.js";
import { createListing } from "./listing.js";
import { isExplicitContainer, startTask } from "./tasks.js";

const MODEL_STORAGE_KEY = "workshed.model";

/** Creates the form. With `run`, it continues that run, and shows a Stop button while the run is active. */
export function createComposer({ run, container } = {}) {
  const files = new Set();
  const skills = new Map();
  let domains = container?.network_policy?.allowed_domains ?? [];
  const isConfigurable = !isExplicitContainer(container);
  let isStarting = false;

  const textarea = h("textarea", {
    "aria-label": "Task",
    placeholder: run ? "Follow up…" : "Describe a task…",
    rows: run ? 1 : 3,
    oninput: update,
    onkeydown: sendOnEnter,
    onpaste: (event) => acceptFiles(event, event.clipboardData),
  });
  const model = createModelField(run?.response.model ?? localStorage.getItem(MODEL_STORAGE_KEY));
  const chips = h("div.chips");
  const sendButton = h("button.primary", createIcon("send"), "Run");
  const stopButton = h("button", { type: "button", onclick: () => run.cancel() }, createIcon("stop"), "Stop");
  const createOptionButton = (name, label, onclick) =>
    h("button.borderless", { type: "button", onclick }, createIcon(name), label);
  const element = h(
    "form.composer",
    { onsubmit: submit, ondragover: allowFileDrop, ondrop: (event) => acceptFiles(event, event.dataTransfer) },
    chips,
    textarea,
    h(
      "div.options",
      createOptionButton("attach", "Files", async () => attachFiles(await chooseFiles({ multiple: true }))),
      isConfigurable && [
        createOptionButton("skill", "Skills", pickSkills),
        createOptionButton("globe", "Domains", pickDomains),
      ],
      model.element,
      stopButton,
      sendButton,
    ),
  );

  function update() {
    stopButton.hidden = !run?.isRunning;
    sendButton.hidden = !stopButton.hidden;
    sendButton.disabled = sendButton.hidden || isStarting || !textarea.value.trim();
    element.ariaBusy = isStarting;
  }

  function renderChips() {
    const createChip = (name, label, onRemove) => {
      function remove() {
        onRemove();
        renderChips();
        textarea.focus();
      }
      return h("span.chip", createIcon(name), label, createIconButton("close", `Remove ${label}`, remove));
    };
    const removeDomain = (domain) => (domains = domains.filter((other) => other !== domain));
    setChildren(
      chips,
      [...files].map((file) => createChip("file", file.name, () => files.delete(file))),
      [...skills].map(([id, name]) => createChip("skill", name, () => skills.delete(id))),
      isConfigurable && domains.map((domain) => createChip("globe", domain, () => removeDomain(domain))),
    );
  }

  function attachFiles(selectedFiles) {
    for (const file of selectedFiles) files.add(file);
    renderChips();
  }

  /** Attaches dropped or pasted files. Copied spreadsheet cells contain text and an image; the text has priority. */
  function acceptFiles(event, transfer) {
    if (!transfer.files.length || (event.type === "paste" && transfer.types.includes("text/plain"))) return;
    event.preventDefault();
    attachFiles(transfer.files);
  }

  function pickSkills() {
    const createChoice = ({ id, name, description }) => {
      function onchange({ target }) {
        if (target.checked) skills.set(id, name);
        else skills.delete(id);
        renderChips();
      }
      const checkbox = h("input", { type: "checkbox", checked: skills.has(id), onchange });
      return h("label.choice", checkbox, h("b", name), h("span", description));
    };
    const emptyText = "No skills yet. Add them on the Skills page.";
    const list = createListing("skills", (entries) => entries.map(createChoice), emptyText);
    const note = container && h("small", "Choosing any replaces the skills that the container has.");
    const doneButton = h("button.primary", { onclick: () => dialog.close() }, "Done");
    const dialog = openDialog("Skills", [list.element, note, h("div.buttons", doneButton)]);
    list.refresh();
  }

  function pickDomains() {
    const field = createDomainsField(domains);
    function onsubmit() {
      domains = [...new Set(splitWords(field.control.value))];
      renderChips();
    }
    const buttons = h("div.buttons", h("button.primary", "Done"));
    openDialog("Network access", h("form", { method: "dialog", onsubmit }, field, buttons));
    field.control.focus();
  }

  function sendOnEnter(event) {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    sendButton.click();
  }

  async function submit(event) {
    event.preventDefault();
    if (sendButton.disabled) return;
    const task = {
      text: textarea.value,
      model: model.getValue(),
      files: [...files],
      skills: [...skills.keys()],
      domains,
    };
    isStarting = true;
    update();
    try {
      const id = await startTask(task, { previous: run?.response, container });
      textarea.value = "";
      if (!run) localStorage.setItem(MODEL_STORAGE_KEY, task.model);
      location.hash = api.buildPath`#/runs/${id}`;
    } finally {
      isStarting = false;
      update();
    }
  }

  renderChips();
  update();
  return { element, update };
}

export function createDomainsField(domains = []) {
  const placeholder = "api.example.com *.example.org";
  const input = h("input", { name: "domains", value: domains.join(" "), placeholder, spellcheck: "false" });
  const hint = h("small", "Commands can reach these and nothing else. With none, the container has no network.");
  return h("label.field", "Allowed domains", input, hint);
}

function allowFileDrop(event) {
  if (event.dataTransfer.types.includes("Files")) event.preventDefault();
}

/** Creates a free-text field with suggestions, since a backend may serve models that it does not list. */
function createModelField(initialModel) {
  const input = h("input.model", {
    "aria-label": "Model",
    placeholder: "Default model",
    list: "models",
    value: initialModel,
    spellcheck: "false",
  });
  const options = h("datalist", { id: "models" });
  // Ignore errors: an unavailable backend is reported when a task starts.
  const createOption = ({ id }) => h("option", { value: id });
  api.get("models").then(
    ({ data }) => setChildren(options, data.map(createOption)),
    () => {},
  );
  return { element: [input, options], getValue: () => input.value.trim() };
}
