// Builds elements. Strings only ever become text nodes, so nothing that a model or a task wrote is markup.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") for (const pair of Object.entries(value)) element.style.setProperty(...pair);
    else if (value != null && value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  for (const child of children.flat(Infinity)) if (child != null && child !== false) element.append(child);
  return element;
}

export const h = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
export const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const section = (title, ...children) => h("section", {}, h("h2", {}, title), children);
export const note = (...text) => h("p", { class: "quiet" }, text);
export const badge = (text, kind = text) => h("span", { class: "badge", "data-kind": kind }, text);

// A cell knows its heading, so that a narrow window can show each row as a card.
export function table(heads, rows, kind = "") {
  const head = h("tr", {}, heads.map((text) => h("th", { scope: "col" }, text)));
  const body = rows.map((cells) => h("tr", {}, cells.map((cell, index) => h("td", { "data-head": heads[index].textContent ?? heads[index] }, cell))));
  return h("div", { class: `scrolls ${kind}` }, h("table", {}, h("thead", {}, head), h("tbody", {}, body)));
}

export function number(value) {
  if (typeof value !== "number") return value ?? "–";
  const size = Math.abs(value);
  if (size >= 1e9 || (size && size < 1e-3)) return value.toExponential(1);
  return value.toLocaleString("en", size >= 1000 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 3 });
}

export const interval = (ends) => (ends?.[0] == null ? "" : `[${ends.map(number).join(", ")}]`);
export const signed = (value) => `${value > 0 ? "+" : ""}${number(value)}`;

// A change on the same tasks, with its 95% interval.
export function change(value, ends) {
  const isNoise = ends?.[0] == null || (ends[0] <= 0 && 0 <= ends[1]);
  const verdict = isNoise ? badge("within noise", "finding") : value > 0 ? badge("better", "succeeded") : badge("worse", "failed");
  return [`${signed(value)} ${interval(ends)} `, verdict];
}

export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
