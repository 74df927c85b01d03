// Chooses the page that the address names, and keeps it fresh. A page is { load(query), draw(data, query) }.

import { compare } from "./compare.js";
import { h } from "./dom.js";
import { episode, group, task } from "./episodes.js";
import { overview } from "./overview.js";
import { ask, changed, here, link } from "./place.js";
import { rollouts } from "./rollouts.js";
import { settings } from "./settings.js";

const PAGES = { overview, rollouts, episode, group, task, compare, settings };
const TABS = { overview: "Overview", rollouts: "Rollouts", compare: "Compare", settings: "Settings" };
const OF_ONE_RUN = { before: null, skip: null, group_id: null, step_b: null, a: null, b: null };
const REFRESH_MS = 3000;
const [header, trouble, main] = ["header", "#trouble", "main"].map((name) => document.querySelector(name));
let shown = { address: null, view: null, text: null };
let turn = 0;
let timer;
let ignored = null; // why a part of the address was left out
const scrolled = new Map(); // by address, so that Back finds its place

function navigation(runs, name, run) {
  const tab = (page, title) => h("a", { id: `tab-${page}`, href: link(page), "aria-current": page === name && "page" }, title);
  const choose = ({ target: { value } }) =>
    (location.hash = Object.hasOwn(TABS, name) ? changed({ ...OF_ONE_RUN, run: value }) : link("overview", { run: value }));
  const options = runs.map((each) => h("option", { value: each, selected: each === run }, each));
  return [
    h("strong", {}, "agl-ray"),
    h("nav", {}, Object.entries(TABS).map(([page, title]) => tab(page, title))),
    h("label", {}, "Run ", h("select", { id: "run", onchange: choose }, options)),
  ];
}

function tokenForm() {
  const input = h("input", { type: "password", id: "token", required: true, pattern: "[!-~]+" });
  const submit = (event) => {
    event.preventDefault();
    sessionStorage.setItem("token", input.value);
    show();
  };
  return h("form", { onsubmit: submit }, h("label", {}, "The token, from the printed link or AGL_TOKEN", input), h("button", {}, "Open"));
}

// A redraw must not take away what is being typed, selected or read with the keys.
const isBusy = () =>
  document.querySelector(":is(select:open, svg:focus-visible, .tokens:focus)") ||
  [...document.querySelectorAll("form input")].some((input) => input.value !== input.defaultValue) ||
  [...document.querySelectorAll("form option")].some((option) => option.index && option.selected !== option.defaultSelected) ||
  !getSelection().isCollapsed;

async function show() {
  clearTimeout(timer);
  const [mine, address, { page, query }] = [++turn, location.hash, here()];
  const name = Object.hasOwn(PAGES, page) ? page : "overview";
  const began = performance.now();
  try {
    const runs = await ask("runs");
    if (!query.has("run") && mine === turn) return location.replace(changed({ run: runs[0] })); // the first may change
    const data = await PAGES[name].load(query, runs);
    if (mine !== turn) return;
    const [text, moved] = [JSON.stringify([runs, data]), address !== shown.address];
    if (moved || (text !== shown.text && !isBusy())) {
      const [focused, run] = [document.activeElement, query.get("run")];
      if (moved) scrolled.set(shown.address, { top: scrollY, focused });
      const view = name + (query.has("a") ? " of a pair" : "");
      const earlier = view === shown.view ? null : scrolled.get(address);
      header.replaceChildren(...navigation(runs, name, run));
      main.replaceChildren(h("div", {}, PAGES[name].draw(data, query)));
      document.title = `${run} · ${name} · agl-ray`;
      const again = ({ id, href }) => document.getElementById(id) ?? [...document.links].find((each) => each.href === href);
      const same = earlier ? again(earlier.focused) : view === shown.view ? again(focused) : null;
      if (shown.view) (same ?? (moved ? main : null))?.focus({ preventScroll: true });
      if (view !== shown.view) scrollTo(0, earlier?.top ?? 0);
      shown = { address, view, text };
    }
    if (ignored?.address !== address) ignored = null;
    [trouble.textContent, trouble.hidden] = [ignored?.text ?? "", !ignored];
    if (PAGES[name].isLive?.(data) === false) return;
  } catch (error) {
    if (mine !== turn) return;
    if (error.field && query.has(error.field)) {
      ignored = { address: changed({ [error.field]: null }), text: `${error.message} The page is shown without it.` };
      return location.replace(ignored.address);
    }
    [trouble.textContent, trouble.hidden] = [error.message, false];
    if (error.status === 401) {
      shown.address = null;
      main.replaceChildren(tokenForm());
      return document.getElementById("token").focus();
    }
    if (error.status === 404 || error.status === 400) {
      shown.address = null;
      main.replaceChildren(h("a", { href: "#/" }, "Go to the overview"));
    }
    if (error.status < 500) return;
  }
  // A slow answer is asked for less often, so that a page left open costs the run little.
  timer = setTimeout(() => document.hidden || show(), Math.max(REFRESH_MS, 20 * (performance.now() - began)));
}

// Taken out of the address, so that a link can be shared without it.
const token = new URLSearchParams(location.search).get("token");
if (token) {
  sessionStorage.setItem("token", token);
  history.replaceState(null, "", location.pathname + location.hash);
}

history.scrollRestoration = "manual"; // the browser would do it before the page is drawn
addEventListener("hashchange", show);
document.addEventListener("visibilitychange", () => document.hidden || show());
show();
