// Chooses the page that the address names, and keeps it fresh. A page is { load(query), draw(data, query) }.

import { h } from "./dom.js";
import { episode, group, task } from "./episodes.js";
import { overview } from "./overview.js";
import { ask, changed, here, link } from "./place.js";
import { rollouts } from "./rollouts.js";

const PAGES = { overview, rollouts, episode, group, task };
const REFRESH_MS = 3000;
const [header, trouble, main] = ["header", "#trouble", "main"].map((name) => document.querySelector(name));
let shown = { address: null, name: null, text: null };
let turn = 0;
let timer;

function navigation(runs, name, run) {
  const tab = (page, title) => h("a", { id: `tab-${page}`, href: link(page), "aria-current": page === name && "page" }, title);
  const choose = (event) => (location.hash = link(name === "rollouts" ? name : "overview", { run: event.target.value }));
  const options = runs.map((each) => h("option", { value: each, selected: each === run }, each));
  return [
    h("strong", {}, "agl-ray"),
    h("nav", {}, tab("overview", "Overview"), tab("rollouts", "Rollouts")),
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
  document.querySelector(":is(select:open, svg:focus-visible)") ||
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
      header.replaceChildren(...navigation(runs, name, run));
      main.replaceChildren(h("div", {}, PAGES[name].draw(data, query)));
      document.title = `${run} · ${name} · agl-ray`;
      const same = document.getElementById(focused.id) ?? [...document.links].find((each) => each.href === focused.href);
      if (shown.name) (name === shown.name && same ? same : moved ? main : null)?.focus({ preventScroll: true });
      if (name !== shown.name) scrollTo(0, 0);
      shown = { address, name, text };
    }
    trouble.hidden = true;
    if (PAGES[name].isLive?.(data) === false) return;
  } catch (error) {
    if (mine !== turn) return;
    [trouble.textContent, trouble.hidden] = [error.message, false];
    if (error.status === 401) {
      shown.address = null;
      main.replaceChildren(tokenForm());
      return document.getElementById("token").focus();
    }
    if (error.status === 404) {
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

addEventListener("hashchange", show);
document.addEventListener("visibilitychange", () => document.hidden || show());
show();
