// The panel that lists a container's files.

import * as api from "./api.js";
import { downloadFile, getContainerFile } from "./content.js";
import { chooseFiles, confirmDelete } from "./dialogs.js";
import { h } from "./dom.js";
import { formatSize } from "./format.js";
import { createIcon, createIconButton } from "./icons.js";
import { createListing } from "./listing.js";
import { openPreview } from "./preview.js";
import { addFiles } from "./tasks.js";

export function createFilesPanel(containerId) {
  const url = api.buildPath`containers/${containerId}/files`;
  const list = createListing(url, (files) => h("ul.rows", files.map(renderRow)), "No files yet.");

  function renderRow({ id, path, bytes }) {
    const file = getContainerFile(containerId, id, path.replace("/mnt/data/", ""));
    async function deleteFile() {
      if (!(await confirmDelete(file.name, "It is removed from the container."))) return;
      await api.remove(api.buildPath`containers/${containerId}/files/${id}`);
      await list.refresh();
    }
    const label = [createIcon("file"), h("span", file.name)];
    return h(
      "li",
      h("button.borderless.name", { title: path, onclick: () => openPreview(file) }, label),
      h("span.secondary", formatSize(bytes)),
      createIconButton("download", `Download ${file.name}`, () => downloadFile(file)),
      createIconButton("trash", `Delete ${file.name}`, deleteFile),
    );
  }

  async function uploadFiles() {
    await addFiles(containerId, await chooseFiles({ multiple: true })).finally(list.refresh);
  }

  const uploadButton = h("button.borderless", { onclick: uploadFiles }, createIcon("upload"), "Upload");
  return { element: h("div", list.element, uploadButton), refresh: list.refresh };
}
