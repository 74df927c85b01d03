// One episode's messages, tool calls and tokens.

import { badge, counted, h, note, number } from "./dom.js";
import { ask } from "./place.js";

const LONG_TEXT = 2000; // characters; more is folded
const UNLIKELY = -6; // the logprob that gets the full shade

const IMAGE_MARK = /\[image ([0-9a-f]{32})\]/;
const images = new Map(); // by digest, so that a redraw does not fetch them again

// The mark stays until the picture has come, and for good if the store has no such image.
function picture(digest) {
  const holder = h("div", { class: "picture" }, `[image ${digest}]`);
  if (!images.has(digest)) images.set(digest, ask("image", { id: digest }));
  images.get(digest).then(
    (url) => url && holder.replaceChildren(h("img", { src: url, alt: `Image ${digest.slice(0, 8)}` })),
    () => images.delete(digest),
  );
  return holder;
}

function text(value) {
  const pieces = (typeof value === "string" ? value : JSON.stringify(value, null, 2)).split(IMAGE_MARK);
  return pieces.map((piece, place) => (place % 2 ? picture(piece) : (piece || pieces.length === 1) ? folded(piece) : null));
}

function folded(whole) {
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

// A reply is one stop for Tab. The arrow keys, a finger or the mouse then read its tokens.
function tokens({ ids, logprobs, pieces }) {
  const about = (index) => `token ${ids[index]}, probability ${number(Math.exp(logprobs[index]))}, logprob ${number(logprobs[index])}`;
  const spans = ids.map((id, index) => {
    const style = { "--shade": `${Math.round(100 * Math.min(1, logprobs[index] / UNLIKELY))}%` };
    return h("span", { title: about(index), style, onpointerdown: () => read(index) }, pieces ? pieces[index] : `${id} `);
  });
  const readout = h("p", { class: "readout", "aria-live": "polite" });
  let place = 0;
  function read(index) {
    spans[place].classList.remove("chosen");
    place = Math.max(0, Math.min(ids.length - 1, index));
    spans[place].classList.add("chosen");
    readout.textContent = `${JSON.stringify(spans[place].textContent)}: ${about(place)}`;
  }
  function press(event) {
    const to = { ArrowLeft: place - 1, ArrowRight: place + 1, Home: 0, End: ids.length }[event.key];
    if (to === undefined || event.altKey) return;
    event.preventDefault();
    read(to);
  }
  const keys = ids.length && { tabindex: 0, role: "group", "aria-label": "Tokens. The arrow keys read them.", onfocus: () => read(place), onkeydown: press };
  return [h("pre", { class: "tokens", ...keys }, spans), readout];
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
    episode.judges_reason && block("judge", "the judge", text(episode.judges_reason)),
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
