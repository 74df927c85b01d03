// A run's settings, and how those of other runs differ.

import { h, note, section, table } from "./dom.js";
import { ask } from "./place.js";
import { chosenRuns, runBoxes } from "./runs.js";

function shown(run, key) {
  if (!(key in run.values)) return "–";
  const value = run.values[key];
  return h("code", {}, run.digests.includes(key) ? `digest ${value}` : typeof value === "string" ? value : JSON.stringify(value));
}

export const settings = {
  async load(query, all) {
    const chosen = chosenRuns(query, all);
    return { ...chosen, runs: await Promise.all(chosen.names.map((run) => ask("settings", { run }))) };
  },
  draw({ names, others, runs }) {
    if (runs.includes(null)) return [h("h1", {}, "Settings"), note("Settings need the run folder: use agl dashboard RUN.")];
    const keys = [...new Set(runs.flatMap((run) => Object.keys(run.values)))];
    const differing = keys.filter((key) => new Set(runs.map((run) => JSON.stringify(run.values[key]))).size > 1);
    const listed = (some, among, kind) => table(["Key", ...among.map((_, index) => names[index])], some.map((key) => [key, ...among.map((run) => shown(run, key))]), `cards ${kind}`);
    const changes = runs.flatMap((run, index) => run.changes.map((text) => h("li", {}, runs.length > 1 ? `${names[index]}: ${text}` : text)));
    return [
      h("h1", {}, "Settings"),
      h("div", { class: "controls" }, runBoxes(names, others)),
      runs.length > 1 && section("Differences", differing.length ? listed(differing, runs, "differences") : note("There are none.")),
      changes.length > 0 && section("Changes during training", h("ul", {}, changes)),
      section(runs.length > 1 ? "The same in all" : "The newest values", listed(keys.filter((key) => !differing.includes(key)), runs.slice(0, 1), "same")),
      note("A value that may hold a secret is shown only as a digest."),
    ];
  },
};
