// The list of rollouts, and its filters.

import { badge, counted, h, note, number, table } from "./dom.js";
import { ask, changed, link } from "./place.js";

const FILTERS = {
  text: ["Text", { type: "search", maxlength: 1000, placeholder: "in the task, a message or an error" }],
  step: ["Step", { type: "number", min: 0 }],
  mode: ["Mode", ["train", "val", "test"]],
  status: ["Status", ["succeeded", "failed", "running", "preparing", "queuing", "requeuing", "cancelled"]],
  min_reward: ["Reward from", { type: "number", step: "any" }],
  max_reward: ["Reward to", { type: "number", step: "any" }],
};

export function advantage(rollout) {
  if (rollout.trained_in == null) return rollout.stale_in ? "dropped as stale" : "not trained on";
  const [low, high] = [Math.min(...rollout.advantage), Math.max(...rollout.advantage)];
  return !rollout.advantage.length ? "not kept" : low === high ? number(low) : `${number(low)} to ${number(high)}`;
}

export function rolloutTable(rows) {
  const cells = (each) => [
    h("a", { href: link("episode", { id: each.rollout_id }) }, each.rollout_id),
    each.group_id ? h("a", { href: link("group", { id: each.group_id }), title: "Its group" }, `${each.step} ${each.mode}`) : each.mode,
    badge(each.status),
    number(each.reward),
    advantage(each),
    ...[each.task, each.reply].map((text) => h("div", { class: "preview" }, text)),
  ];
  return table(["Rollout", "Step and group", "Status", "Reward", "Advantage", "Task", "Last reply"], rows.map(cells));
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
    location.hash = link("rollouts", Object.fromEntries(new FormData(event.target)));
  };
  return h("form", { role: "search", onsubmit: submit }, Object.entries(FILTERS).map(field), h("button", { id: "filter" }, "Filter"));
}

export const rollouts = {
  load: (query) =>
    ask("rollouts", Object.fromEntries([...Object.keys(FILTERS), "group_id", "before"].map((key) => [key, query.get(key)]))),
  draw: (found, query) => [
    h("h1", {}, "Rollouts"),
    filters(query),
    note(found.more ? "At least " : "", counted(found.count, query.get("before") ? "older rollout" : "rollout"), ", the newest first."),
    found.count > 0 && rolloutTable(found.rollouts),
    h(
      "p",
      { class: "controls" },
      query.get("before") && h("a", { href: changed({ before: null }) }, "Newest"),
      found.older && h("a", { id: "older", href: changed({ before: found.older }) }, "Older"),
    ),
  ],
};
