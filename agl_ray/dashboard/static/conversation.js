// One episode's messages, tool calls and tokens.

import { badge, counted, h, note, number } from "./dom.js";

const LONG_TEXT = 2000; // characters; more is folded
const UNLIKELY = -6; // the logprob that gets the full shade

function text(value) {
  const whole = typeof value === "string" ? value : JSON.stringify(value, null, 2);
  if (whole.length <= LONG_TEXT) return h("pre", {}, whole);
  const rest = h("summary", {}, `${counted(whole.length - LONG_TEXT, "more character")}`);
  return [h("pre", {}, whole.slice(0, LONG_TEXT)), h("details", {}, rest, h("pre", {}, whole.slice(LONG_TEXT)))];
}

const toolCalls = (message) =>
  (message.tool_calls ?? []).map(({ function: tool }) =>
    h("div", { class: "tool" }, badge(`calls ${tool?.name}`, "tool"), text(tool?.arguments ?? "")),
  );

const body = (message) => [
  message.reasoning_content && h("div", { class: "quiet" }, text(message.reasoning_content)),
  message.content && text(message.content),
  toolCalls(message),
];

const block = (role, label, content) => h("div", { class: "message", "data-role": role }, h("p", { class: "who" }, label), content);

function tokens({ ids, logprobs, pieces }) {
  const token = (id, index) => {
    const shade = Math.min(1, logprobs[index] / UNLIKELY);
    const title = `token ${id}, logprob ${number(logprobs[index])}`;
    return h("span", { title, style: { "--shade": `${Math.round(100 * shade)}%` } }, pieces ? pieces[index] : `${id} `);
  };
  return h("pre", { class: "tokens" }, ids.map(token));
}

function reply(call, advantage) {
  const mean = call.ids && call.logprobs.reduce((sum, each) => sum + each, 0) / call.ids.length;
  const facts = [
    call.ids ? `${counted(call.ids.length, "token")} after ${number(call.prompt_tokens)}` : "from another model",
    call.ids && `weights ${call.version}, mean logprob ${number(mean)}`,
    call.reward != null && `reward ${number(call.reward)}`,
    ...Object.entries(call.parts ?? {}).map(([name, value]) => `${name} ${number(value)}`),
    advantage != null && `advantage ${number(advantage)}`,
    call.tools?.length > 0 && `offered ${call.tools.join(", ")}`,
  ];
  const label = [
    "assistant ",
    call.finish_reason === "length" && badge("cut at the token limit", "finding"),
    call.forked && badge("forked", "finding"),
    call.ids && !call.trained && badge("excluded"),
    h("small", {}, " ", facts.filter(Boolean).join(" · ")),
  ];
  return block("assistant", label, call.pieces && call.trained ? [tokens(call), toolCalls(call.answer)] : [body(call.answer), call.trained && tokens(call)]);
}

export function conversation(episode) {
  const trained = episode.calls.filter((call) => call.trained);
  const turn = (call) => [
    !call.continues && note(call.kept ? `Again from message ${call.kept}:` : "A new conversation:"),
    call.messages.map((message) => block(message.role, message.role, body(message))),
    reply(call, episode.advantage.length > 1 ? episode.advantage[trained.indexOf(call)] : null),
  ];
  return h(
    "div",
    { class: "conversation" },
    episode.calls.length ? episode.calls.map(turn) : note("It made no model call."),
    episode.error && h("pre", { class: "error" }, episode.error),
    episode.notices.map((notice) => note(notice)),
  );
}

export function shadeKey(episodes) {
  const calls = episodes.flatMap((episode) => episode.calls).filter((call) => call.trained);
  const sample = (logprob) => h("span", { style: { "--shade": `${(100 * logprob) / UNLIKELY}%` } }, ` ${logprob} `);
  const missing = calls.some((call) => !call.pieces) && " The model's tokenizer is not on this machine, so they are ids.";
  return calls.length > 0 && note("Sampled tokens, by logprob: ", h("span", { class: "tokens" }, [0, -1, -3, UNLIKELY].map(sample)), missing);
}

export { text };
