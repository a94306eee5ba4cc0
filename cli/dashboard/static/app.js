// The frame round the views, and the polling that feeds them.
//
// A view is {title, load(params), render(data, params, node)}. `render` builds all of it afresh, and `patch`
// applies the difference. A view may also have `everyMs(data)`, `nodeOf(data)`, and `badge(node)` with its `tone`. One that
// `isHidden` has no tab. One with `blank` data is drawn even if it cannot be read, so that its filters can be mended.

import { get, takeToken } from "./api.js";
import { h, patch } from "./dom.js";
import { clock } from "./format.js";
import { href, notify, page, route } from "./page.js";
import { empty } from "./parts.js";
import { keepScrolling } from "./scrolling.js";
import approvals from "./views/approvals.js";
import crashes from "./views/crashes.js";
import letters from "./views/letters.js";
import keys from "./views/keys.js";
import search from "./views/search.js";
import traces from "./views/traces.js";
import transcript from "./views/transcript.js";
import tree from "./views/tree.js";
import usage from "./views/usage.js";

const VIEWS = new Map(
  Object.entries({ tree, crashes, traces, search, letters, approvals, usage, transcript, keys }),
);
const LINK_STATES = {
  up: ["good", "Live"],
  down: ["bad", "Node down"],
  silent: ["warn", "Node not answering"],
  lost: ["bad", "Disconnected"],
};

let node = null;
let shown = {};
let failure = null;
let round = 0;
let timer;

const currentView = () => VIEWS.get(route().view) ?? tree;

async function poll() {
  clearTimeout(timer);
  const mine = ++round;
  if (document.hidden) return;
  const view = currentView();
  const loading = view.load(route().params);
  const asking = view.nodeOf ? loading.then(view.nodeOf) : get("node");
  // The journal's views do not wait for a node that is slow to answer.
  const answered = asking.catch(() => ({ ...node, state: "lost" })).then((found) => (node = found));
  const [result] = await Promise.allSettled([loading]);
  if (mine !== round) return;
  failure = result.reason;
  if (!failure) shown = { view, data: result.value };
  draw();
  const drawn = JSON.stringify({ ...node, at: 0, rows: 0 });
  await answered;
  if (mine !== round) return;
  if (JSON.stringify({ ...node, at: 0, rows: 0 }) !== drawn) draw();
  if (failure?.status !== 401) timer = setTimeout(poll, (!failure && view.everyMs?.(shown.data)) || 1000);
}

function draw() {
  const view = currentView();
  const root = document.getElementById("app");
  const before = root.querySelector(".panel");
  const wasInPanel = before?.contains(document.activeElement);
  const selected = root.querySelector(".row[aria-current] .opener");
  const scrollBack = keepScrolling(root);
  page.nodeIsUp = node?.state === "up";
  document.title = [view.title, node?.name, "bulkheads"].filter(Boolean).join(" · ");
  patch(
    root,
    h("div", { id: "app" }, header(view), banner(), h("main", { key: view.title }, body(view)), toast()),
  );
  const after = root.querySelector(".panel");
  if (after && after !== before && document.activeElement.matches("a, body"))
    after.focus({ preventScroll: true });
  if (!after && wasInPanel) selected?.focus();
  scrollBack();
}

function body(view) {
  if (failure?.status === 401) return h("div.card", empty("This page needs its token", failure.message));
  const data = shown.view === view ? shown.data : view.blank;
  if (data) return view.render(data, route().params, node, failure || shown.view !== view);
  return h("div.card", failure ? empty("This view could not be read", failure.message) : empty("Loading…"));
}

function header(current) {
  const tab = ([name, view]) => {
    const figure = node && view.badge?.(node);
    const attributes = { href: href(name), "aria-current": view === current && "page" };
    return h("a", attributes, view.title, Boolean(figure) && h("span.count", { class: view.tone }, figure));
  };
  const [tone, text] = LINK_STATES[node?.state] ?? [null, "Connecting"];
  return h(
    "header.top",
    h("h1", h("img", { src: "/icon.svg", alt: "" }), "bulkheads", node?.name && h("span", node.name)),
    h("nav", { "aria-label": "Views" }, [...VIEWS].filter(([, view]) => !view.isHidden).map(tab)),
    h("span.badge.link", { class: tone, role: "status" }, text),
    h("button.theme", { onclick: switchTheme, "aria-label": "Light or dark", title: "Light or dark" }),
  );
}

function banner() {
  const say = (tone, title, text) =>
    h("p.banner", { class: tone, role: "alert" }, h("strong", title), " ", text);
  const old = node?.at ? ` The tree is as it was at ${clock(node.at)}.` : "";
  if (failure?.status === 401) return null;
  if (failure && currentView().blank) return say("bad", "This cannot be shown.", failure.message);
  if (failure && shown.view === currentView()) return say("bad", "This is out of date.", failure.message);
  if (node?.state === "down") {
    return say(
      "bad",
      "The node is down.",
      `The journal can still be read, and the page will reconnect.${old}`,
    );
  }
  if (node?.state === "silent") {
    return say(
      "warn",
      "The node does not answer.",
      `Its supervisor process is restarting, busy or frozen.${old}`,
    );
  }
  return node?.storage_error && say("bad", "The journal cannot be written.", node.storage_error);
}

function toast() {
  const { notice } = page;
  const close = h("button.close", { onclick: () => notify(null), "aria-label": "Dismiss" }, "×");
  const box = notice && h("p.toast", { class: notice.failed && "bad" }, h("span", notice.text), close);
  return h("div.toasts", { "aria-live": "polite" }, box);
}

function switchTheme() {
  const root = document.documentElement;
  const isDark = root.dataset.theme
    ? root.dataset.theme === "dark"
    : matchMedia("(prefers-color-scheme: dark)").matches;
  root.dataset.theme = isDark ? "light" : "dark";
  localStorage.setItem("theme", root.dataset.theme);
}

function onKey(event) {
  if (event.target.matches("input, textarea, select")) return;
  if (event.key === "Escape") document.querySelector(".panel .close")?.click();
  if (event.key === "/" && document.querySelector("input")) {
    event.preventDefault();
    document.querySelector("input").focus();
  }
}

function arrive() {
  takeToken();
  draw();
  poll();
}

document.documentElement.dataset.theme = localStorage.getItem("theme") ?? "";
document.addEventListener("visibilitychange", poll);
addEventListener("hashchange", arrive);
addEventListener("refresh", poll);
addEventListener("redraw", draw);
addEventListener("resize", draw);
addEventListener("keydown", onKey);
arrive();
