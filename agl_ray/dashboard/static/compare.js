// Two validations, task by task: of one run, or of two runs or evaluations. The chosen run is B.

import { shadeKey, text } from "./conversation.js";
import { change, counted, h, note, number, section, table } from "./dom.js";
import { column } from "./episodes.js";
import { ask, changed, link } from "./place.js";

function choosers({ runs, report }, query) {
  const select = (title, id, options, chosen, also = {}) => {
    const choose = (event) => (location.hash = changed({ [id]: event.target.value, a: null, b: null, ...also }));
    const option = ([value, label]) => h("option", { value, selected: `${value}` === (chosen ?? "") }, label);
    return h("label", {}, `${title} `, h("select", { id, onchange: choose }, options.map(option)));
  };
  const steps = (side, usual) => [["", usual], ...report.choices[side].map((step) => [step, `step ${step}`])];
  const against = query.get("against") ?? query.get("run");
  return h(
    "div",
    { class: "controls" },
    select("A is", "against", runs.map((run) => [run, run]), against, { step_a: null }),
    select("A at", "step_a", steps(0, against === query.get("run") ? "its first" : "its best"), query.get("step_a")),
    select(`B is ${query.get("run")} at`, "step_b", steps(1, "its best"), query.get("step_b")),
  );
}

function figures(report) {
  const row = (label, each) => [label, number(each.tasks), number(each.a), number(each.b), change(each.difference, each.interval)];
  const named = (kind, all) => Object.entries(all).map(([name, each]) => row(`${kind} ${name}`, each));
  const rows = [row("All", report), ...named("Source", report.sources), ...named("Part", report.parts)];
  return table(["", "Tasks", `A: ${report.labels.a}`, `B: ${report.labels.b}`, "B less A, with its 95% interval"], rows, "cards figures");
}

function tasks(title, listed, count) {
  const row = (each) => {
    const shown = typeof each.task === "string" ? each.task : JSON.stringify(each.task);
    const opens = h("a", { href: changed({ a: each.rollout_a, b: each.rollout_b }) }, "Side by side");
    return [number(each.a), number(each.b), each.source ?? "", h("div", { class: "preview wide" }, shown.slice(0, 500)), opens];
  };
  return section(
    `${title} in B: ${counted(count, "task")}`,
    count > 0 && table(["A", "B", "Source", "Task", ""], listed.map(row), `cards ${title.toLowerCase()}`),
    count > listed.length && note(`These are the ${listed.length} largest changes. agl compare --json lists them all.`),
  );
}

export const compare = {
  async load(query, runs) {
    const places = [{ run: query.get("against") ?? query.get("run") }, { run: query.get("run") }];
    const report = await ask("comparison", { against: places[0].run, step_a: query.get("step_a"), step_b: query.get("step_b") });
    const ids = query.has("a") && query.has("b") ? [query.get("a"), query.get("b")] : [];
    const pair = await Promise.all(ids.map(async (id, side) => ({ ...(await ask("episode", { id, ...places[side] })), place: places[side] })));
    return { runs, report, pair };
  },
  isLive: ({ report }) => Boolean(report.refusal),
  draw(data, query) {
    const { report, pair } = data;
    if (report.refusal) return [h("h1", {}, "Compare"), choosers(data, query), note(report.refusal)];
    if (pair.length) {
      return [
        h("h1", {}, "One task, in A and B"),
        h("p", {}, h("a", { href: changed({ a: null, b: null }) }, "All tasks")),
        section("Task", text(pair[0].task)),
        shadeKey(pair),
        h("div", { class: "side-by-side" }, ["a", "b"].map((side, index) => column(pair[index], h("h2", {}, report.labels[side])))),
      ];
    }
    return [
      h("h1", {}, "Compare"),
      choosers(data, query),
      figures(report),
      report.notes.map((each) => note(each)),
      query.has("against") && h("p", {}, h("a", { href: link("settings", { with: query.get("against") }) }, "How their settings differ")),
      tasks("Better", report.better, report.counts.better),
      tasks("Worse", report.worse, report.counts.worse),
    ];
  },
};
