// Small helpers for building the page. Strings always become text nodes, never markup.

export const $ = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter((child) => child || child === 0));
  return made;
}

export const span = (className, ...children) => element("span", { className }, ...children);
export const count = (number) => number.toLocaleString("en");
export const valueText = (value) =>
  typeof value === "number" ? String(Number(value.toPrecision(4))) : value;

/** A rounded probability never reads as certain. */
export function percent(p) {
  return p > 0.999 ? ">99.9%" : p < 0.001 ? "<0.1%" : `${(100 * p).toFixed(1)}%`;
}

/** The first option has the empty value, and stands for none of the others. */
export function setOptions(select, none, values) {
  select.replaceChildren(new Option(none, ""), ...values.map((v) => new Option(v || "(empty)", v)));
}

export function complain(error) {
  if (error.name !== "AbortError") Object.assign($("problem"), { textContent: error.message, hidden: false });
}
