// The choice of further runs, which the overview and the settings show beside the chosen one.

import { h } from "./dom.js";
import { changed } from "./place.js";

export function chosenRuns(query, all) {
  const others = all.filter((name) => name !== query.get("run"));
  return { names: [query.get("run"), ...query.getAll("with").filter((name) => others.includes(name))], others };
}

export function runBoxes(names, others) {
  const toggle = (name) => (event) => {
    const rest = names.slice(1).filter((each) => each !== name);
    location.hash = changed({ with: event.target.checked ? [...rest, name] : rest });
  };
  const box = (name, index) =>
    h("label", {}, h("input", { type: "checkbox", id: `with-${index}`, checked: names.includes(name), onchange: toggle(name) }), name);
  return others.length > 0 && h("span", { role: "group", "aria-label": "Compare with" }, "Compare with ", others.map(box));
}
