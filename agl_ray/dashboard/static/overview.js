// A run at a glance: findings, curves, where a step's time goes, and its parts.

import { chart, colour } from "./chart.js";
import { badge, change, counted, h, interval, note, number, section, table } from "./dom.js";
import { ask, changed, link } from "./place.js";
import { chosenRuns, runBoxes } from "./runs.js";

const USUAL_KEYS = ["teacher/kl", "judge/failed", "policy/entropy", "groups/constant_reward", "time/step_s"];
const SILENT_S = 15;

function findings({ findings: found, error }) {
  const item = ({ code, evidence, cure, error: text, rollout_id: id }) =>
    h(
      "li",
      {},
      h("p", {}, badge(code, "finding"), " ", evidence),
      text && h("pre", { class: "error" }, text),
      h("p", {}, cure, " ", id && h("a", { href: link("episode", { id }) }, "Look at a rollout")),
    );
  const none = found ? "No findings." : "Findings need the run folder: use agl dashboard RUN.";
  return [
    error && h("pre", { class: "error" }, error),
    found?.length ? section("Findings", h("ul", { class: "findings" }, found.map(item))) : !error && note(none),
  ];
}

function validation({ validations }) {
  if (!validations.length) return null;
  const [first, last] = [validations[0], validations.at(-1)];
  const ends = (step, key) => [step[`${key}_low`], step[`${key}_high`]];
  const sources = Object.keys(last).flatMap((key) => key.match(/^val\/sources\/([^/]+)\/reward$/)?.[1] ?? []);
  const hasChange = "val/change" in last;
  const row = (label, prefix) => [
    label,
    ...validations.map((step) => `${number(step[`${prefix}/reward`])} ${interval(ends(step, `${prefix}/reward`))}`),
    ...(hasChange ? [`${prefix}/change` in last ? change(last[`${prefix}/change`], ends(last, `${prefix}/change`)) : "–"] : []),
  ];
  const heads = ["Tasks", ...validations.map((step) => `Step ${step.step}`), ...(hasChange ? [`Change since step ${last["val/change_since"]}`] : [])];
  const ofSource = (name) => row(h("a", { href: link("rollouts", { mode: "val", source: name }) }, name), `val/sources/${name}`);
  return section(
    "Validation",
    table(heads, [row("All", "val"), ...sources.map(ofSource)], "cards validation"),
    note("Brackets hold 95% intervals. ", first !== last && h("a", { href: link("compare") }, "See which tasks changed")),
  );
}

function curves({ names, runs, others }, query) {
  const open = (step, source) => (location.hash = link("rollouts", { step, source }));
  const lines = (key, label, dashed) =>
    runs.map((run, index) => ({
      label: runs.length > 1 ? `${names[index]} ${label}` : label,
      points: run.curves[key],
      bars: run.curves[`${key}_low`]?.map(([step, low], place) => [step, low, run.curves[`${key}_high`][place][1]]),
      colour: colour(index),
      dashed,
    }));
  const keys = [...new Set(runs.flatMap((run) => Object.keys(run.curves)))];
  if (!keys.length) return note("No step has ended yet. ", h("a", { href: link("rollouts") }, "See the rollouts"));
  const modes = ["train", "val", "test"];
  const keyOf = (mode, key) => `${mode === "train" && key === "missing" ? "rollouts" : mode}/${key}`;
  const paired = (title, key, source) =>
    chart(title, modes.flatMap((mode) => lines(keyOf(mode, key), mode, mode !== "train")), (step) => open(step, source));
  const isEver = (key, holds) =>
    runs.some((run) => modes.some((mode) => run.curves[keyOf(mode, key)]?.some(([, value]) => holds(value))));
  const parts = new Set(keys.flatMap((key) => key.match(/^(?:train|val|test)\/parts\/(.*)/s)?.[1] ?? []));
  const sources = new Set(keys.flatMap((key) => key.match(/^(?:train|val)\/sources\/([^/]+)\/reward$/)?.[1] ?? []));
  const chosen = query.get("key");
  const options = keys.map((key) => h("option", { value: key, selected: key === chosen }, key));
  const choose = (event) => (location.hash = changed({ key: event.target.value }));
  return section(
    "Curves",
    h(
      "div",
      { class: "controls" },
      h("label", {}, "Also plot ", h("select", { id: "key", onchange: choose }, h("option", {}, ""), options)),
      runBoxes(names, others),
      names.length > 1 && h("a", { href: link("settings", { with: names.slice(1) }) }, "How their settings differ"),
    ),
    h(
      "div",
      { class: "charts" },
      paired(isEver("reward_is_upper_bound", Boolean) ? "Reward (an upper bound where episodes failed)" : "Reward", "reward"),
      keys.includes("curriculum/replaced") ? chart("Tasks that the curriculum chose: the training reward is of a changing mix", lines("curriculum/replaced", ""), open) : [],
      isEver("missing", Boolean) ? paired("Rollouts missing from the reward", "missing") : [],
      [...sources].map((source) => paired(`Source: ${source}`, `sources/${source}/reward`, source)),
      [...parts].map((part) => [
        paired(`Reward part: ${part}`, `parts/${part}`),
        isEver(`part_shares/${part}`, (share) => share < 1) ? paired(`Share that reports ${part}`, `part_shares/${part}`) : [],
      ]),
      [...new Set([chosen ?? [], USUAL_KEYS].flat())].map((key) => chart(key, lines(key, ""), open)),
    ),
  );
}

function budget(step) {
  if (!step) return null;
  const time = (name) => step[`time/${name}_s`] ?? 0;
  const within = (whole, rest, named) => {
    const parts = Object.entries(named).map(([label, name]) => [label, time(name)]);
    return [...parts, [rest, time(whole) - parts.reduce((sum, [, seconds]) => sum + seconds, 0)]];
  };
  const parts = [
    ...within("sample", "other sampling", { "waiting for agents": "agents", prefill: "prefill", decode: "decode" }),
    ...within("learn", "other learning", { packing: "packing", "forward and backward": "forward_backward", optimiser: "optimizer" }),
    ["weight sync", time("publish")],
  ].filter(([, seconds]) => seconds > 0);
  const rows = parts.map(([label, seconds]) => {
    const share = Math.min(1, seconds / time("step"));
    const bar = h("div", { class: "bar", style: { width: `${100 * share}%` } });
    return [label, `${seconds.toFixed(2)} s`, `${Math.round(100 * share)}%`, bar];
  });
  return section(`Step ${step.step} took ${number(time("step"))} s`, h("div", { class: "budget" }, table(["Phase", "Time", "Share", ""], rows)));
}

function health({ parts, workers, restarts, rollouts }) {
  const state = (silent) => (silent ? badge("silent", "failed") : badge("up", "succeeded"));
  const own = (parts ?? []).map((part) => [`${part.role} ${part.index}`, state(part.silent), `pid ${part.pid} on ${part.node}`]);
  const outside = (workers ?? []).map((each) => [each.worker_id, badge(each.status), `last heard at ${each.heard}`]);
  const rows = parts ? own : outside;
  const listed = (counts) => Object.entries(counts ?? {}).map(([name, count]) => `${name} ${number(count)}`).join(", ");
  return section(
    "Parts",
    rows.length ? table(["Part", "State", "Where"], rows) : note("None is running."),
    note(`Restarts: ${listed(restarts) || "none"}. Rollouts in the store: ${listed(rollouts) || "none"}.`),
  );
}

export const overview = {
  async load(query, all) {
    const { names, others } = chosenRuns(query, all);
    const [state, ...runs] = await Promise.all([ask("health"), ...names.map((name) => ask("curves", { run: name }))]);
    // Only what would look different counts as news.
    state.parts = state.parts?.map(({ silent_s: seconds, ...part }) => ({ ...part, silent: seconds > SILENT_S }));
    state.workers = state.parts ? null : state.workers?.map((each) => ({ ...each, heard: new Date(1000 * each.heard).toLocaleTimeString() }));
    return { names, runs, others, state };
  },
  draw: (data, query) => [
    h("h1", {}, data.names[0], " ", data.state.state && badge(data.state.state), " ", h("small", {}, counted(data.runs[0].last?.step ?? 0, "step"))),
    findings(data.state),
    validation(data.runs[0]),
    curves(data, query),
    h("div", { class: "columns" }, budget(data.runs[0].last), health(data.state)),
  ],
};
