// One episode, a group's members side by side, and one task early and late.

import { chart, colour } from "./chart.js";
import { conversation, shadeKey, text } from "./conversation.js";
import { badge, counted, h, note, number, section, table } from "./dom.js";
import { ask, changed, link } from "./place.js";
import { advantage, rolloutTable } from "./rollouts.js";

const SIDE_BY_SIDE = 16;
const awaitsStep = (each) => each.mode === "train" && each.reward != null && each.trained_in == null && !each.discarded;
const isOpen = (each) => !["succeeded", "failed", "cancelled"].includes(each.status) || awaitsStep(each);
const scores = (each) => [badge(each.status), ` reward ${number(each.reward)} · advantage: ${advantage(each)}`];

export const column = (each, ...above) =>
  h(
    "article",
    {},
    above,
    h("h3", {}, h("a", { href: link("episode", { id: each.rollout_id, ...each.place }) }, each.rollout_id)),
    h("p", {}, scores(each)),
    conversation(each),
  );

function spanTable(spans) {
  const parents = new Map(spans.map((span) => [span.span_id, span.parent_id]));
  const depth = (id, above = 0) => (parents.has(id) && above < 12 ? depth(parents.get(id), above + 1) : above);
  const row = (span) => [
    span.sequence_id,
    h("span", { style: { "padding-left": `${depth(span.parent_id)}em` } }, span.name),
    span.end_time && span.start_time ? `${(span.end_time - span.start_time).toFixed(3)} s` : "–",
    span.status.status_code === "ERROR" ? [badge("error", "failed"), " ", span.status.description] : number(span.reward),
    h("details", {}, h("summary", {}, counted(Object.keys(span.attributes).length, "attribute")), text(span.attributes), span.events.map(text)),
  ];
  return table(["#", "Name", "Time", "Reward or error", "Details"], spans.map(row));
}

export const episode = {
  load: (query) => ask("episode", { id: query.get("id") }),
  isLive: isOpen,
  draw: (each) => [
    h("h1", {}, each.rollout_id, " ", h("small", {}, [each.group_id && `step ${each.step}`, each.mode, each.source].filter(Boolean).join(", "))),
    h("p", {}, scores(each)),
    h(
      "p",
      { class: "controls" },
      each.group_id && h("a", { href: link("group", { id: each.group_id }) }, "Its group"),
      h("a", { href: link("task", { id: each.rollout_id }) }, "This task, early and late"),
    ),
    section("Task", text(each.task)),
    section("Conversation", shadeKey([each]), conversation(each)),
    each.spans.length > 0 && section("Spans", spanTable(each.spans)),
    section(
      "Attempts",
      table(
        ["#", "Status", "Worker", "Error"],
        each.attempts.map((attempt, index) => [index + 1, badge(attempt.status), attempt.worker_id, attempt.error && text(attempt.error)]),
      ),
    ),
  ],
};

export const group = {
  async load(query) {
    const found = await ask("rollouts", { group_id: query.get("id") ?? "none" });
    const rows = found.rollouts.toSorted((a, b) => (b.reward ?? -Infinity) - (a.reward ?? -Infinity) || 0);
    const members = await Promise.all(rows.slice(0, SIDE_BY_SIDE).map((row) => ask("episode", { id: row.rollout_id })));
    return { count: found.count, rows, members };
  },
  isLive: ({ rows }) => rows.some(isOpen),
  draw: ({ count, rows, members }, query) =>
    count
      ? [
          h("h1", {}, "A group ", h("small", {}, `step ${rows[0].step}, ${rows[0].mode}, ${counted(count, "rollout")}`)),
          section("Task", text(members[0].task)),
          h("p", {}, h("a", { href: link("task", { id: rows[0].rollout_id }) }, "This task, early and late")),
          shadeKey(members),
          h("div", { class: "side-by-side", tabindex: 0, role: "group", "aria-label": "Members, the best first" }, members.map((each) => column(each))),
          count > SIDE_BY_SIDE && [
            rolloutTable(rows.slice(SIDE_BY_SIDE)),
            h("p", {}, h("a", { href: link("rollouts", { group_id: query.get("id") }) }, `All ${count} members`)),
          ],
        ]
      : note("This run has no such group."),
};

export const task = {
  async load(query) {
    const times = await ask("same-task", { id: query.get("id") });
    const ids = times.length ? [query.get("early") ?? times[0].rollout_id, query.get("late") ?? times.at(-1).rollout_id] : [];
    return { times, ends: await Promise.all(ids.map((id) => ask("episode", { id }))) };
  },
  isLive: () => false,
  draw({ times, ends }) {
    if (!times.length) return note("No rollout of this task has ended yet.");
    const label = (time) => `${time.step == null ? time.rollout_id : `step ${time.step}, ${time.mode}`}: mean reward ${number(time.mean)}`;
    const chooser = (end, index) => {
      const option = (time) => h("option", { value: time.rollout_id, selected: time.rollout_id === ends[index].rollout_id }, label(time));
      const choose = (event) => (location.hash = changed({ [end.toLowerCase()]: event.target.value }));
      return h("label", {}, `${end} `, h("select", { id: end, onchange: choose }, times.map(option)));
    };
    const points = times.filter((time) => time.step != null && time.mean != null).map((time) => [time.step, time.mean]);
    const open = (step) => (location.hash = changed({ late: times.find((time) => time.step === step).rollout_id }));
    return [
      h("h1", {}, "One task, early and late"),
      section("Task", text(ends[0].task)),
      times.length === 1 && note("The run has met this task only once. A validation task is met at every validation."),
      shadeKey(ends),
      h("div", { class: "side-by-side" }, ["Early", "Late"].map((end, index) => column(ends[index], chooser(end, index)))),
      points.length > 1 && h("div", { class: "charts" }, chart("Its mean reward", [{ label: "reward", points, colour: colour(0) }], open)),
    ];
  },
};
