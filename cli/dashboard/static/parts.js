// Pieces that several views use.

import { h } from "./dom.js";
import { clock, number, words } from "./format.js";
import { act, hrefWith, page, refresh, route, setParams } from "./page.js";

const TONES = {
  good: "running handled forwarded published done recovered approved",
  warn: "starting retrying restarting stopping paused behind restarted fork_server_lost",
  bad: "failing stuck dead failed crashed escalated start_failed spawn_failed reload_failed rejected",
  info: "pending queued delayed parked waiting",
};

export const toneOf = (state) => Object.keys(TONES).find((tone) => TONES[tone].split(" ").includes(state));
export const badge = (state, tone = toneOf(state)) => h("span.badge", { class: tone }, words(state));
export const link = (to, text) => h("a", { href: to }, text);
export const none = () => h("span.none", "–");
export const note = (...text) => h("p.note", text);
export const empty = (title, ...text) => h("div.empty", h("h2", title), h("p", text));
export const section = (title, ...body) => h("section.part", { key: title }, h("h3", title), body);
export const report = (text) =>
  h("pre", { class: text.includes('  File "') && "traceback", tabindex: 0 }, text);
export const toolbar = (title, ...controls) => h("div.toolbar", h("h2", title), controls);

export function tile(label, value, { detail, tone, to, chart } = {}) {
  const body = [h("span.label", label), h("span.value", { class: tone }, value), h("span.detail", detail)];
  return h(to ? "a.tile" : "div.tile", { href: to }, body, chart);
}

/** Each column is "Heading", or "Heading.class". A narrow screen has no headings, so each cell carries its own. */
export function table(name, columns, rows, title = (text) => text) {
  const labels = columns.map((column) => column.split(".")[0]);
  const heading = (column, place) =>
    h(column.replace(/^[^.]*/, "th"), { scope: "col" }, title(labels[place]));
  const body = h("tbody", { onkeydown: step }, rows);
  for (const { cells } of body.rows)
    [...cells].forEach((cell, place) => (cell.dataset.label = labels[place]));
  return h(`table.${name}`, h("thead", h("tr", columns.map(heading))), body);
}

/** A list that is found where it was left. `place` is any data that tells it from others. */
export function scroller(place, ...children) {
  const name = JSON.stringify(place);
  return h("div.scroll", { key: name, "data-place": name }, children);
}

/** Each of `turns` is a label and an address, or false. */
export function pager(status, ...turns) {
  const links = turns.filter(Boolean).map(([label, to]) => h("a", { key: label, href: to }, label));
  return h("div.pager", h("span.quiet", status), links);
}

/** `pages` has the position that each page so far began after, so that there is a way back. */
export function numberedPager(status, pages, next) {
  const before = pages ? pages.split(".") : [];
  const turn = (label, to) => [label, hrefWith({ pages: to.join(".") })];
  return pager(
    status,
    before.length > 0 && turn("Previous", before.slice(0, -1)),
    next && turn("Next", [...before, next]),
  );
}

/** A row that follows its `opener` wherever it is clicked. */
export function row(attributes, ...cells) {
  const onclick = (event) => {
    const isPlain = !event.target.closest("a, button") && getSelection().isCollapsed;
    if (isPlain) event.currentTarget.querySelector(".opener").click();
  };
  return h("tr.row", { ...attributes, onclick }, cells);
}

export const opener = (to, ...text) => h("a.opener", { href: to }, text);

function step(event) {
  const way = { ArrowDown: "nextElementSibling", ArrowUp: "previousElementSibling" }[event.key];
  const next = way && event.target.closest("tr")[way]?.querySelector(".opener");
  if (!next) return;
  event.preventDefault();
  next.focus();
}

/** The details of what the parameter `param` selects. */
export function panel(param, title, ...body) {
  const close = h(
    "a.close",
    { href: hrefWith({ [param]: null }), "aria-label": "Close", title: "Close (Esc)" },
    "×",
  );
  const attributes = { key: route().params[param], "aria-label": "Details", tabindex: -1 };
  return h("aside.panel", attributes, h("header", h("h2", title), close), h("div.body", body));
}

/** Pairs of a label and a value. Those without a value are left out. */
export function facts(pairs) {
  const given = Object.entries(pairs).filter(([, value]) => value != null && value !== false && value !== "");
  return h(
    "dl",
    given.map(([label, value]) => [h("dt", label), h("dd", value)]),
  );
}

/** Without a total, it has no bar to fill. */
export function progressBar(progress) {
  if (!progress) return null;
  const { done, total, note } = progress;
  const text = `${number(done)}${total === null ? "" : ` of ${number(total)}`} ${note}`;
  return h(
    "div.progress",
    total > 0 && h("progress", { max: total, value: done, "aria-label": "Progress" }),
    h("span.quiet", text.trim()),
  );
}

export function excerpt(title, { text, cut }, command) {
  const rest = ["This is cut short. For all of it, run ", h("code", command), "."];
  return section(title, h("pre", { tabindex: 0 }, text), cut && note(rest));
}

/** A message's payload, and any that it had before an edit. */
export function payloads({ payload, edits }, command, editor) {
  const earlier = ({ at, payload }, place) =>
    excerpt(place ? `Payload until ${clock(at)}` : "Original payload", payload, command);
  const title = edits.length ? `Payload, edited at ${clock(edits.at(-1).at)}` : "Payload";
  return [editor ? section(title, editor) : excerpt(title, payload, command), edits.map(earlier)];
}

let typing;

/** A field that edits a parameter of the address. */
export function field(param, label, resets = {}, size = null) {
  const oninput = (event) => {
    setParams({ ...resets, [param]: event.target.value });
    clearTimeout(typing);
    typing = setTimeout(refresh, 200);
  };
  const value = route().params[param] ?? "";
  return h("input", {
    class: size,
    type: "search",
    placeholder: label,
    "aria-label": label,
    spellcheck: "false",
    value,
    oninput,
  });
}

export function select(param, label, values, resets) {
  const oninput = (event) => (location.hash = hrefWith({ ...resets, [param]: event.target.value }));
  const options = [h("option", { value: "" }, label), values.map((value) => h("option", { value }, value))];
  return h("select", { "aria-label": label, value: route().params[param] ?? "", oninput }, options);
}

export function choice(param, options, resets = {}) {
  const current = route().params[param] ?? "";
  const option = ([value, label]) =>
    h(
      "a",
      { href: hrefWith({ ...resets, [param]: value }), "aria-current": value === current && "true" },
      label,
    );
  return h("div.choice", options.map(option));
}

/** A button that asks the node to do something. `confirm` is a question to put first. */
export function action(label, name, body, { primary, confirm, then, disabled } = {}) {
  const onclick = async () => {
    if (confirm && !window.confirm(confirm)) return;
    if (await act(name, body)) then?.();
    refresh();
  };
  const title = !page.nodeIsUp && "This needs a running node.";
  const state = { disabled: disabled || !page.nodeIsUp, "aria-busy": page.busy && "true" };
  return h("button", { class: primary && "primary", title, onclick, ...state }, label);
}
