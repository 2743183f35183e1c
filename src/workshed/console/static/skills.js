// The page that manages skills and their versions.

import * as api from "./api.js";
import { downloadFile } from "./content.js";
import { chooseFiles, confirmDelete, openDialog } from "./dialogs.js";
import { createBadge, createTable, h } from "./dom.js";
import { formatDateTime } from "./format.js";
import { createIcon, createIconButton } from "./icons.js";
import { createListing } from "./listing.js";
import { createPlainPage } from "./page.js";

export function createSkillsPage() {
  const list = createListing(
    "skills",
    (skills) => createTable(["Name", "Description", "Version", ""], skills.map(renderRow)),
    "No skills yet. A skill is a folder with a SKILL.md, which the model reads when a task calls for it.",
  );

  function renderRow(skill) {
    async function deleteSkill() {
      if (!(await confirmDelete(skill.name, "All its versions are deleted."))) return;
      await api.remove(api.buildPath`skills/${skill.id}`);
      await list.refresh();
    }
    const archive = { name: `${skill.name}.zip`, url: api.buildPath`skills/${skill.id}/content` };
    const openVersions = () => showVersions(skill, list.refresh);
    const actions = h(
      "div.actions",
      h("button.borderless", { "aria-label": `Versions of ${skill.name}`, onclick: openVersions }, "Versions"),
      createIconButton("download", `Download ${skill.name}`, () => downloadFile(archive)),
      createIconButton("trash", `Delete ${skill.name}`, deleteSkill),
    );
    return [[h("b", skill.name), h("code.id", skill.id)], skill.description, skill.default_version, actions];
  }

  list.refresh();
  return createPlainPage("Skills", createUploadButtons("Add", "skills", list.refresh), list.element);
}

function createUploadButtons(verb, url, onUploaded) {
  async function uploadFiles(attributes) {
    const files = await chooseFiles(attributes);
    if (!files.length) return;
    await api.post(url, api.buildForm(files.map((file) => ["files[]", file, file.webkitRelativePath || file.name])));
    await onUploaded();
  }
  return [
    h("button", { onclick: () => uploadFiles({ webkitdirectory: true }) }, createIcon("upload"), `${verb} folder`),
    h("button", { onclick: () => uploadFiles({ accept: ".zip" }) }, createIcon("upload"), `${verb} zip`),
  ];
}

function showVersions(skill, onchange) {
  const url = api.buildPath`skills/${skill.id}`;
  const content = h("div");

  async function reload() {
    skill = await api.get(url);
    const list = createListing(`${url}/versions`, (versions) =>
      createTable(["Version", "Added", ""], versions.map(renderRow)),
    );
    await Promise.all([list.refresh(), onchange()]);
    content.replaceChildren(list.element);
  }

  function renderRow({ version, created_at }) {
    async function deleteVersion() {
      if (await confirmDelete(`version ${version}`, "Requests that name it will fail.")) {
        await api.remove(`${url}/versions/${version}`).then(reload);
      }
    }
    const setDefault = () => api.post(url, { default_version: version }).then(reload);
    const actions = [
      h("button.borderless", { onclick: setDefault }, "Make default"),
      createIconButton("trash", `Delete version ${version}`, deleteVersion),
    ];
    const isDefault = version === skill.default_version;
    return [
      version,
      formatDateTime(created_at),
      h("div.actions", isDefault ? createBadge("success", "default") : actions),
    ];
  }

  openDialog(`Versions of ${skill.name}`, [
    content,
    h("div.buttons", createUploadButtons("Add version from", `${url}/versions`, reload)),
  ]);
  return reload();
}
