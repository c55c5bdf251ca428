// Starts the page, and moves between the gallery and a case.

import { json, request, takeToken } from "./api.js";
import { setUpCase, settled, showCase } from "./case.js";
import { $, complain, element } from "./dom.js";
import { hasNeighbour, load, neighbour, setUpGallery, showGallery } from "./gallery.js";
import { setUpUploads } from "./upload.js";
import { toggleMap } from "./viewer.js";

let about, current;

function reveal(id) {
  for (const main of document.querySelectorAll("main")) main.hidden = main.id !== id;
}

async function route() {
  const hash = location.hash, from = current;
  current = /^#case=(\w+)$/.exec(hash)?.[1];
  $("problem").hidden = true;
  $("case").inert = true; // The case that is leaving takes no more corrections.
  await settled();
  if (hash !== location.hash) return;
  if (!current) {
    reveal(about.split ? "gallery" : "empty");
    return about.split && showGallery(from);
  }
  try {
    await showCase(current);
  } catch (error) {
    if (hash === location.hash) reveal(null);
    throw error;
  }
  if (hash !== location.hash) return;
  $("previous").disabled = !hasNeighbour(current, -1);
  $("next").disabled = !hasNeighbour(current, 1);
  $("steps").hidden = !hasNeighbour(current, 0);
  $("case").inert = false;
  reveal("case");
  $("subject").focus({ preventScroll: true });
  scrollTo(0, 0);
}

function openCase(key) {
  if (key) location.hash = `case=${key}`;
}

async function exportCorrections() {
  await settled();
  const href = URL.createObjectURL(await (await request("corrections.csv")).blob());
  element("a", { href, download: "corrections.csv" }).click();
  URL.revokeObjectURL(href);
}

function shortcut(event) {
  if (event.ctrlKey || event.metaKey || event.altKey || $("upload").open) return;
  if (event.target.matches("input, select") && !(current && event.key === "Escape")) return;
  const step = (id) => () => $("case").inert || $(id).click();
  const keys = current
    ? { n: step("next"), p: step("previous"), m: () => $("case").inert || toggleMap(), Escape: leave }
    : { "/": () => $("filters").elements.namedItem("id").focus() };
  if (!keys[event.key]) return;
  event.preventDefault();
  keys[event.key]();
}

function leave() {
  document.activeElement.blur(); // This saves a number that was being typed.
  location.hash = "";
}

async function start() {
  takeToken();
  window.onhashchange = () => (takeToken() ? location.reload() : about && route().catch(complain));
  about = await json("about");
  document.title = `${about.title} · cbm-tune`;
  $("source").textContent = `${about.title} · ${about.model}`;
  setUpGallery(about);
  setUpCase(about);
  setUpUploads(about, openCase);
  $("export").hidden = !about.concepts.length;
  $("new").hidden = false;
  $("export").onclick = () => exportCorrections().catch(complain);
  $("previous").onclick = () => neighbour(current, -1).then(openCase, complain);
  $("next").onclick = () => neighbour(current, 1).then(openCase, complain);
  $("problem").onclick = () => ($("problem").hidden = true);
  document.onkeydown = shortcut;
  if (location.hash) await load(0);
  await route();
}

start().catch(complain);
