// The gallery: filters, and one page of subjects at a time.

import { json, lazyImages, onlyLatest } from "./api.js";
import { $, complain, count, element, percent, setOptions, span } from "./dom.js";

const PAGE = 48;
const fields = $("filters").elements;
const restart = onlyLatest();
let about, offset = 0, listing = { total: 0, subjects: [] };

export function setUpGallery(description) {
  about = description;
  $("notes").append(...about.notes.map((note) => element("li", {}, note)));
  setOptions(fields.label, "Any", about.classes);
  setOptions(fields.prediction, "Any", about.classes);
  setOptions(fields.concept, "Any", about.concepts.map((concept) => concept.name));
  setOptions(fields.column, "Any", about.kept.map(([name]) => name));
  offerFields();
  $("filters").onsubmit = (event) => event.preventDefault();
  $("filters").oninput = ({ target }) => {
    offerFields(target);
    load(0).catch(complain);
  };
  $("earlier").onclick = () => turn(-PAGE).catch(complain);
  $("later").onclick = () => turn(PAGE).catch(complain);
  $("cards").onkeydown = moveFocus;
}

/** `from` is the key of the case that the reader comes back from. */
export async function showGallery(from) {
  await load(offset);
  (cards()[place(from)] ?? $("gallery").querySelector("h1")).focus();
}

export const hasNeighbour = (key, step) =>
  place(key) >= 0 && offset + place(key) + step >= 0 && offset + place(key) + step < listing.total;

/** The key of the subject before or after this one, which may be on another page. */
export async function neighbour(key, step) {
  const wanted = offset + place(key) + step;
  if (!listing.subjects[wanted - offset]) await load(offset + step * PAGE);
  return listing.subjects[wanted - offset]?.key;
}

const place = (key) => listing.subjects.findIndex((subject) => subject.key === key);
const cards = () => [...$("cards").querySelectorAll("a")];

/** Shows only the fields that apply to the chosen finding and column. */
function offerFields(changed) {
  const concept = about.concepts[fields.concept.selectedIndex - 1];
  const [column, cells] = about.kept[fields.column.selectedIndex - 1] ?? [];
  if (changed === fields.concept) {
    setOptions(fields.value, "Any", concept?.values ?? []);
    fields.value.selectedIndex = concept?.kind === "binary" ? 2 : 0;
    fields.low.value = fields.high.value = "";
  }
  if (changed === fields.column) {
    setOptions($("cell-choice"), "Any", cells ?? []);
    $("cell-text").value = "";
  }
  const continuous = concept?.kind === "continuous";
  for (const [field, applies] of [
    [fields.concept, about.concepts.length],
    [fields.source, concept],
    [fields.value, concept && !continuous],
    [fields.low, continuous],
    [fields.high, continuous],
    [fields.column, about.kept.length],
    [$("cell-choice"), cells],
    [$("cell-text"), column && !cells],
  ]) {
    field.disabled = field.parentElement.hidden = !applies;
  }
}

export async function load(start) {
  const signal = restart();
  const given = [...fields].filter((field) => !field.disabled && (field.value || field.selectedIndex > 0));
  const query = new URLSearchParams([...given.map((f) => [f.name, f.value]), ["offset", start], ["limit", PAGE]]);
  const found = await json(`subjects?${query}`, { signal });
  if (start && !found.subjects.length) return load(0);
  [listing, offset] = [found, start];
  const image = lazyImages(signal);
  $("cards").replaceChildren(...listing.subjects.map((subject) => card(subject, image)));
  $("count").textContent = `${count(listing.total)} in ${about.split}, ${count(listing.wrong)} answered wrongly`;
  $("range").textContent = listing.total
    ? `${count(offset + 1)}–${count(offset + listing.subjects.length)} of ${count(listing.total)}`
    : "No subject passes these filters.";
  $("earlier").disabled = offset === 0;
  $("later").disabled = offset + PAGE >= listing.total;
}

async function turn(step) {
  await load(offset + step);
  cards()[0]?.focus({ preventScroll: true });
  scrollTo(0, 0);
}

function card(subject, image) {
  const right = subject.label === subject.prediction;
  const of = about.classes.length === 2 ? about.classes[1] : subject.prediction;
  const link = element(
    "a",
    { href: `#case=${subject.key}`, className: "card" },
    !about.embeddings && image(`cases/${subject.key}/thumbnail`),
    span("name", element("b", {}, subject.id), span(right ? "tag right" : "tag wrong", right ? "right" : "wrong")),
    span("line", span("soft", "Is "), subject.label),
    span("line", span("soft", "Called "), subject.prediction),
    span("line soft", `${percent(subject.probability)} ${of}`),
    subject.corrected && span("tag corrected", "corrected"),
  );
  return element("li", {}, link);
}

function moveFocus(event) {
  const across = getComputedStyle($("cards")).gridTemplateColumns.split(" ").length;
  const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -across, ArrowDown: across }[event.key];
  if (!step || event.altKey || event.metaKey) return;
  event.preventDefault();
  cards()[cards().indexOf(document.activeElement) + step]?.focus();
}
