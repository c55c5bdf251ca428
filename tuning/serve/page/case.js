// A case: the answer, and the findings with their reasons, which the reader can correct.

import { json, onlyLatest } from "./api.js";
import { $, complain, element, percent, setOptions, span, valueText } from "./dom.js";
import { offerMaps, showViews } from "./viewer.js";

const restart = onlyLatest();
let about, shown, rows = [], queue = Promise.resolve(), waiting = 0;

export function setUpCase(description) {
  about = description;
  $("findings").hidden = !about.concepts.length;
  $("undo").onclick = () => {
    const corrected = rows.filter((row) => shown.answer.concepts[row.concept.name].corrected);
    correct(Object.fromEntries(corrected.map((row) => [row.concept.name, null])));
  };
}

/** Resolves once every correction so far has been saved or refused. */
export const settled = () => queue;

export async function showCase(key) {
  const signal = restart();
  shown = await json(`cases/${key}`, { signal });
  const { facts, answer } = shown, original = answer.before ?? answer;
  $("subject").textContent = facts.id;
  $("saved").textContent = "";
  // A black box has no table of reasons to show its inputs in.
  const given = about.concepts.length ? [] : Object.entries(answer.inputs).map(([name, own]) => [name, inputText(own)]);
  const known = [...given, ...Object.entries(facts.kept), ...(facts.fold ? [["Answered by", `fold ${facts.fold}`]] : [])];
  $("facts").replaceChildren(
    ...known.map(([name, text]) => element("div", {}, element("dt", {}, name), element("dd", {}, text || "–"))),
  );
  // The order is that of the model's own reasons, so that no row moves under the reader's hand.
  const size = (concept) => Math.abs(original.contributions[concept.name]);
  rows = about.concepts.toSorted((a, b) => size(b) - size(a)).map((concept) => findingRow(concept, original));
  $("rows").replaceChildren(...rows.map((row) => row.line));
  showViews(shown, maps());
  draw();
}

/** Corrections go one after another, so that the last one made is the one that is saved. */
function correct(changes) {
  const { key } = shown;
  waiting += 1;
  $("saved").textContent = "Saving…";
  queue = queue.then(async () => {
    const body = JSON.stringify(changes);
    const found = await json(`cases/${key}`, { method: "PATCH", body }).catch((error) =>
      complain(new Error(`The correction was not saved. ${error.message}`)),
    );
    waiting -= 1;
    if (shown.key !== key) return;
    shown = found ?? shown;
    if (waiting) return;
    $("saved").textContent = found ? "Saved" : "Not saved";
    offerMaps(maps());
    draw();
  });
}

function maps() {
  if (about.embeddings) return [];
  return rows.map(({ concept: { name, kind, values } }) => {
    const { answer } = shown, predicted = (answer.before ?? answer).concepts[name].value;
    const seen = about.two_sided.includes(name) ? predicted : values[1];
    const value = kind === "categorical" ? answer.concepts[name].value : seen;
    return { name, value: value ?? "higher", column: kind === "categorical" ? `${name}=${value}` : name };
  });
}

function findingRow(concept, original) {
  const { value, probability } = original.concepts[concept.name];
  const continuous = concept.kind === "continuous";
  const control = element(continuous ? "input" : "select", { ariaLabel: concept.name });
  if (continuous) Object.assign(control, { type: "number", step: "any", placeholder: valueText(value) });
  else setOptions(control, `${value} (${percent(probability)})`, concept.values);
  control.onchange = () => control.reportValidity() && correct({ [concept.name]: control.value || null });

  const recorded = new Map(Object.entries(shown.facts.recorded)).get(concept.name);
  const note = recorded !== undefined && span("recorded", `Recorded: ${valueText(recorded)}`);
  const first = span("tag first", "check first");
  const line = element(
    "tr",
    {},
    element("th", { scope: "row" }, ...breakable(concept.name), " ", first, note),
    element("td", {}, control),
    reasonCell(),
  );
  return { concept, line, control, first, note, recorded };
}

function inputRow(name, answer, longest) {
  const own = answer.inputs[name];
  const line = element(
    "tr",
    {},
    element("th", { scope: "row" }, ...breakable(name), span("recorded", "Clinical variable")),
    element("td", {}, inputText(own), own.note && span("recorded missed", own.note)),
    reasonCell(),
  );
  drawReason(line, answer.contributions[name], longest);
  return line;
}

const inputText = ({ value }) => (value === null ? "Not known" : String(value));

const reasonCell = () => element("td", {}, span("reason", span("track", span("bar")), span("number")));

function drawReason(line, share, longest) {
  const bar = line.querySelector(".bar");
  bar.className = share > 0 ? "bar for" : "bar against";
  bar.style.width = `${(50 * Math.abs(share)) / longest}%`;
  line.querySelector(".number").textContent = signed(share);
}

const breakable = (name) => name.split(/(?<=[:_])/).flatMap((part) => [part, element("wbr")]);

function draw() {
  const { answer, facts } = shown;
  $("answer").replaceChildren(...answerParts(answer, facts));
  $("undo").disabled = !answer.before;
  if (!rows.length) return;
  const shares = Object.values(answer.contributions);
  const longest = Math.max(1, ...[...shares, ...Object.values(answer.before?.contributions ?? {})].map(Math.abs));
  for (const { concept, line, control, first, note, recorded } of rows) {
    const own = answer.concepts[concept.name], share = answer.contributions[concept.name];
    const typing = control === document.activeElement && control.type === "number";
    if (!typing) control.value = own.corrected ? own.value : "";
    line.classList.toggle("corrected", own.corrected);
    if (note) note.classList.toggle("missed", concept.kind !== "continuous" && recorded !== own.value);
    first.hidden = answer.check_first !== concept.name;
    drawReason(line, share, longest);
  }
  $("inputs").replaceChildren(...about.inputs.map(({ name }) => inputRow(name, answer, longest)));
  $("against").textContent = about.classes.length === 2 ? `← ${about.classes[0]}` : "← against";
  $("for").textContent = `${answer.explained} →`;
  const p = percent(answer.probabilities[answer.explained]);
  $("now").textContent = `Answer: ${answer.label} (${p} ${answer.explained})`;
  const total = shares.reduce((a, b) => a + b, 0);
  $("sum").textContent =
    `In log-odds of ${answer.explained}: baseline ${signed(answer.baseline)}, ` +
    `findings ${about.inputs.length ? "and variables " : ""}${signed(total)}, total ${signed(answer.baseline + total)}.`;
}

function answerParts(answer, facts) {
  const { before, threshold, probabilities } = answer;
  const likeliest = about.classes.toSorted((a, b) => probabilities[b] - probabilities[a]);
  const classes = about.classes.length === 2 ? [about.classes[1]] : likeliest.slice(0, 4);
  const verdict = facts.label === answer.label ? "tag right" : "tag wrong";
  const rule = threshold === null
    ? "The answer is the likeliest class."
    : `The answer is ${about.classes[1]} from the threshold of ${percent(threshold)} up, which the line marks.`;
  return [
    span("soft", before ? `With your corrections. Before them: ${before.label}` : "The model's answer"),
    element("h2", {}, span("called", answer.label), facts.label && span(verdict, `True class: ${facts.label}`)),
    ...classes.map((name) => gauge(name, probabilities[name], before?.probabilities[name], threshold)),
    element("p", { className: "soft" }, `${rule} Probabilities are ${answer.calibrated ? "" : "not "}calibrated.`),
  ];
}

function gauge(name, probability, before, threshold) {
  const fill = span(probability < (threshold ?? (about.classes.length === 2 ? 0.5 : 0)) ? "fill against" : "fill for");
  const mark = threshold !== null && span("threshold");
  fill.style.width = `${100 * probability}%`;
  if (mark) mark.style.left = `${100 * threshold}%`;
  const was = before !== undefined && span("soft", `${percent(before)} → `);
  const figure = span("", was, element("b", {}, percent(probability)));
  return element("div", { className: "gauge" }, span("", `Probability of ${name}`), figure, span("scale", fill, mark));
}

const signed = (number) => `${number < 0 ? "−" : "+"}${Math.abs(number).toFixed(2)}`;
