// The list of rollouts, and its filters.

import { badge, counted, h, note, number, table } from "./dom.js";
import { ask, changed, link } from "./place.js";

const FILTERS = {
  text: ["Text", { type: "search", maxlength: 1000, placeholder: "in a task, prompt, reply or error" }],
  text_in: ["Found in", ["task", "prompt", "reply", "error"]],
  source: ["Source", { type: "text", maxlength: 64, size: 10 }],
  step: ["Step", { type: "number", min: 0 }],
  mode: ["Mode", ["train", "val", "test"]],
  status: ["Status", ["succeeded", "failed", "running", "preparing", "queuing", "requeuing", "cancelled"]],
  min_reward: ["Reward from", { type: "number", step: "any" }],
  max_reward: ["Reward to", { type: "number", step: "any" }],
};

export function advantage(rollout) {
  if (rollout.trained_in == null) return rollout.stale_in ? "dropped as stale" : "not trained on";
  const [low, high] = [Math.min(...rollout.advantage), Math.max(...rollout.advantage)];
  return !rollout.advantage.length ? "for each token" : low === high ? number(low) : `${number(low)} to ${number(high)}`;
}

// The first click puts the highest first, and the second the lowest.
function sortable(title, key, sort) {
  const arrow = { [`-${key}`]: " ↓", [key]: " ↑" }[sort] ?? "";
  const href = changed({ sort: sort === `-${key}` ? key : `-${key}`, before: null, skip: null });
  return h("a", { id: `sort-${key}`, href }, title + arrow);
}

// With `query`, its headings sort the list.
export function rolloutTable(rows, query) {
  const head = (title) => (query ? sortable(title, title.toLowerCase(), query.get("sort")) : title);
  const hasSources = rows.some((each) => each.source);
  const cells = (each) => [
    h("a", { href: link("episode", { id: each.rollout_id }) }, each.rollout_id),
    each.group_id ? h("a", { href: link("group", { id: each.group_id }), title: "Its group" }, `${each.step} ${each.mode}`) : each.mode,
    ...(hasSources ? [each.source && h("a", { href: link("rollouts", { source: each.source }) }, each.source)] : []),
    badge(each.status),
    number(each.reward),
    advantage(each),
    h("div", { class: "preview" }, each.task),
    [h("div", { class: "preview" }, each.reply), each.why && h("div", { class: "why" }, each.why)],
  ];
  const heads = ["Rollout", "Step and group", hasSources ? "Source" : [], "Status", head("Reward"), head("Advantage"), "Task", "Last reply"];
  return table(heads.flat(), rows.map(cells), "cards");
}

function filters(query) {
  const field = ([name, [title, kind]]) => {
    const option = (each) => h("option", { value: each, selected: each === query.get(name) }, each || "any");
    const control = Array.isArray(kind)
      ? h("select", { name, id: name }, ["", ...kind].map(option))
      : h("input", { name, id: name, value: query.get(name), ...kind });
    return h("label", {}, title, control);
  };
  const submit = (event) => {
    event.preventDefault();
    location.hash = link("rollouts", { ...Object.fromEntries(new FormData(event.target)), sort: query.get("sort") });
  };
  return h("form", { role: "search", onsubmit: submit }, Object.entries(FILTERS).map(field), h("button", { id: "filter" }, "Filter"));
}

const ORDERS = { "-reward": "the highest reward", reward: "the lowest reward", "-advantage": "the highest advantage", advantage: "the lowest advantage" };

export const rollouts = {
  load: (query) =>
    ask("rollouts", Object.fromEntries([...Object.keys(FILTERS), "group_id", "sort", "before", "skip"].map((key) => [key, query.get(key)]))),
  draw(found, query) {
    const [sort, isLater] = [query.get("sort"), query.has("before") || query.has("skip")];
    return [
      h("h1", {}, "Rollouts"),
      filters(query),
      note(found.more ? "At least " : "", counted(found.count, isLater ? "more rollout" : "rollout"), `, ${ORDERS[sort] ?? "the newest"} first.`),
      found.count > 0 && rolloutTable(found.rollouts, query),
      h(
        "p",
        { class: "controls" },
        isLater && h("a", { href: changed({ before: null, skip: null }) }, "First page"),
        found.next && h("a", { id: "next", href: changed(found.next) }, "Next page"),
        sort && h("a", { href: changed({ sort: null, skip: null }) }, "Newest first"),
      ),
    ];
  },
};
