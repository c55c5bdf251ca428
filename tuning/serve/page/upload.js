// New images, dropped on the page or chosen in a dialog.

import { json } from "./api.js";
import { $, element, setOptions } from "./dom.js";

const form = $("upload").querySelector("form");

function variableControl({ kind, values }) {
  if (kind === "continuous") return element("input", { type: "number", step: "any", placeholder: "Not known" });
  const select = element("select");
  setOptions(select, "Not known, or another", values);
  return select;
}

export function setUpUploads(about, openCase) {
  const { mask } = form.elements, noun = about.embeddings ? "embeddings (.npy)" : "images";
  const named = about.views.length > 0;
  const fields = (named ? about.views : ["image"]).map((name) =>
    element("input", { name, type: "file", multiple: true, required: !named }),
  );
  const [image] = fields;
  $("files").replaceChildren(...fields.map((own) => element("label", {}, `Its ${named ? `${own.name} ` : ""}${noun} `, own)));
  mask.required = about.needs_masks;
  mask.disabled = mask.parentElement.hidden = !about.needs_masks;
  const controls = about.inputs.map(variableControl);
  $("variables").replaceChildren(...about.inputs.map(({ name }, at) => element("label", {}, name, controls[at])));

  function open() {
    form.reset();
    $("refusal").hidden = true;
    $("upload").showModal();
  }

  async function send() {
    const body = new FormData(form);
    for (const own of fields) if (!own.files.length) body.delete(own.name);
    const bytes = [...body.values()].reduce((sum, file) => sum + file.size, 0);
    if (bytes > about.upload_bytes) {
      throw new Error(`These files are over the server's limit of ${about.upload_bytes / 1e6} MB. See --upload-mb.`);
    }
    const inputs = about.inputs.map(({ name }, at) => [name, controls[at].value]);
    body.set("inputs", JSON.stringify(Object.fromEntries(inputs)));
    const { key } = await json("cases", { method: "POST", body });
    $("upload").close();
    openCase(key);
  }

  form.onsubmit = async (event) => {
    event.preventDefault();
    $("send").disabled = $("refusal").hidden = true;
    await send().catch((error) => Object.assign($("refusal"), { textContent: error.message, hidden: false }));
    $("send").disabled = false;
  };
  $("new").onclick = open;
  $("cancel").onclick = () => $("upload").close();

  const isFileDrop = (event) => event.dataTransfer.types.includes("Files") && event.target.type !== "file";
  document.ondragstart = (event) => event.preventDefault(); // A map must not come back as a scan.
  document.ondragleave = () => document.body.classList.remove("dropping");
  document.ondragover = (event) => {
    if (!isFileDrop(event)) return;
    event.preventDefault();
    document.body.classList.add("dropping");
  };
  document.ondrop = (event) => {
    document.body.classList.remove("dropping");
    if (!isFileDrop(event)) return;
    event.preventDefault();
    if (named) return $("upload").open || open(); // Only the reader knows which view a file is.
    // A model that needs masks takes them in a second drop.
    const field = $("upload").open && mask.required && image.files.length && !mask.files.length ? mask : image;
    if (field === image) open();
    field.files = event.dataTransfer.files;
    if (!controls.length && form.checkValidity()) form.requestSubmit();
  };
}
