// One trace: each message's wait, attempts and run, with its model and tool calls, on one time axis.

import { h } from "../dom.js";
import { clock, compact, cost, count, duration, number, words } from "../format.js";
import { href, hrefWith } from "../page.js";
import {
  badge,
  excerpt,
  facts,
  link,
  note,
  opener,
  pager,
  panel,
  payloads,
  progressBar,
  report,
  row,
  scroller,
  section,
  table,
  tile,
  toolbar,
} from "../parts.js";
import { approvalPanel } from "./approvals.js";

const MAX_INDENTS = 12;
const WAITS = ["parked", "waiting"];
const LEGEND = { wait: "waiting", run: "handler", model: "model", tool: "tool", failure: "failed attempt" };

export function waterfall(trace, chosen, details) {
  const { rows, began, page, pages } = trace;
  const span = trace.ended - began;
  const place = (at) => (100 * (at - began)) / (span || 1);
  const ticks = [0, 1, 2, 3, 4].map((step) => h("span", step ? duration((span * step) / 4) : "0"));
  const grid = table(
    "waterfall",
    ["Step.step", "Took.number.wide", ".chart"],
    rows.map((item) => line(item, place, chosen, pages > 1 && page)),
  );
  grid.querySelector("th.chart").append(h("div.axis", ticks));
  const legend = Object.entries(LEGEND).map(([kind, text]) => h("span", h("i", { class: kind }), text));
  const selected = [...rows, trace.chosen].find((item) => item?.id === chosen);
  const turn = (label, to) => to !== page && to >= 1 && to <= pages && [label, hrefWith({ page: to })];
  const range = `Rows ${number(trace.first)} to ${number(trace.first + rows.length - 1)} of ${number(trace.total)}`;
  return [
    tiles(trace),
    h(
      "div.split",
      h(
        "div.card",
        toolbar(
          [link(href("traces"), "Traces"), h("span.none", " / "), h("code", trace.id)],
          h("div.legend", legend),
          trace.has_transcript && link(href("transcript", { of: trace.id }), "Transcript"),
        ),
        scroller(["trace", trace.id, page], grid),
        pages > 1 &&
          pager(
            range,
            turn("First", 1),
            turn("Previous", page - 1),
            turn("Next", page + 1),
            turn("Last", pages),
          ),
      ),
      selected && panelOf(selected, details, trace),
    ),
  ];
}

function panelOf(item, details, trace) {
  if (item.type === "message") return messagePanel(item, details);
  if (item.type === "record") return recordPanel(item, trace);
  return details ? approvalPanel("row", details) : panel("row", item.name);
}

function outcome({ state, at, pending, redone, failed_at, reason }) {
  if (state === "failed") return `at ${failed_at}: ${words(reason)}`;
  if (state === "pending") return at.length ? `at ${at.join(", ")}` : `${number(pending)} unfinished`;
  return redone ? `with ${count(redone, "task")} redone` : "nothing is left";
}

function tiles(trace) {
  const { id, state, dead, messages, folded, usage, began, ended } = trace;
  return h(
    "div.tiles",
    tile("State", state[0].toUpperCase() + state.slice(1), {
      detail: outcome(trace),
      tone: state === "failed" && "bad",
      to: dead > 0 && href("letters", { trace_id: id }),
    }),
    tile("Duration", duration(ended - began), { detail: `from ${clock(began)}` }),
    tile("Messages", number(messages), {
      detail: folded > 0 && `${number(folded)} to the budget, not drawn`,
    }),
    usage.requests > 0 && [
      tile("Tokens", compact(usage.prompt_tokens + usage.output_tokens), {
        detail: count(usage.requests, "model call"),
      }),
      tile("Cost", cost(usage)),
    ],
  );
}

function line(item, place, chosen, page) {
  const to = hrefWith({ row: item.id, page });
  const isOpen = item.is_pending || item.state === "waiting";
  const took = duration(item.ended - item.began);
  return row(
    { key: item.id, class: item.type, "aria-current": item.id === chosen && "true" },
    h("td.step", h("div", { style: { "--depth": Math.min(item.depth, MAX_INDENTS) } }, label(item, to))),
    h("td.number", isOpen ? h("span.quiet", `${took}…`) : took),
    h("td.chart", h("div.track", bars(item, place))),
  );
}

const sortOf = (item) => (["model", "tool"].includes(item.kind) ? item.kind : "record");

function label(item, to) {
  if (item.type === "approval") {
    return [h("span.tag", "approval"), opener(to, item.label || item.name), badge(item.state)];
  }
  if (item.type === "record") {
    const { usage } = item;
    return [
      h("span.tag", { class: sortOf(item) }, item.kind),
      opener(to, item.name),
      item.failed && badge("failed"),
      usage?.prompt_tokens > 0 &&
        h("span.about", `${compact(usage.prompt_tokens)} → ${compact(usage.output_tokens)}`),
    ];
  }
  return [
    item.label ? opener(to, item.label) : opener(to, item.name, h("span.kind", `.${item.kind}`)),
    item.redone ? badge("failed, and redone", "warn") : item.state !== "handled" && badge(item.state),
    item.is_edited && badge("edited", "info"),
    item.attempts > 1 && h("span.about.warn", count(item.attempts, "attempt")),
  ];
}

function bars(item, place) {
  const bar = (kind, from, to) =>
    h("i", { class: kind, style: { left: `${place(from)}%`, width: `${place(to) - place(from)}%` } });
  if (item.type === "approval") return bar("wait", item.began, item.ended);
  if (item.type === "record") return bar(item.failed ? "broken" : sortOf(item), item.began, item.ended);
  const failure = ({ free, error, at }) =>
    h("i.failure", { class: free && "free", title: error, style: { left: `${place(at)}%` } });
  const started = item.ended - (item.duration_s ?? 0);
  return [
    bar(`${item.state === "running" ? "run" : "wait"} ${item.is_pending ? "open" : ""}`, item.began, started),
    item.duration_s !== null && bar("run", started, item.ended),
    item.failures.filter(({ reason }) => !WAITS.includes(reason)).map(failure),
    item.state === "dead" && !item.failures.length && failure({ at: item.ended, error: item.reason }),
  ];
}

function messagePanel(item, message) {
  const command = `bulkheads trace -v ${item.id}`;
  const attempt = (failure) =>
    h(
      "p.attempt",
      h(
        "strong",
        WAITS.includes(failure.reason) ? "Waited" : failure.free ? "Free retry" : `Attempt ${failure.number}`,
      ),
      h("span.about", `${words(failure.reason)}, ${clock(failure.at)}`),
      h("span.why", failure.error),
    );
  return panel(
    "row",
    [`${item.name}.${item.kind}`, badge(item.state)],
    h(
      "div.actions",
      link(href("tree", { name: item.name.split("/")[0] }), "Show in the tree"),
      message?.has_transcript && link(href("transcript", { of: item.id }), "Transcript"),
      item.state === "dead" && link(href("letters", { id: item.id }), "Open the dead letter"),
      item.replay_of && link(href("traces", { id: item.replay_of }), "The message that it replays"),
    ),
    progressBar(message?.progress),
    facts({
      Id: h("code", item.id),
      Label: item.label,
      From: item.sender,
      Sent: clock(item.began),
      "Next try": message?.next_try_at && clock(message.next_try_at),
      Took: !item.is_pending && duration(item.ended - item.began),
      "Last run": item.duration_s !== null && duration(item.duration_s),
      Reason: item.reason && words(item.reason),
    }),
    item.failures.length > 0 && section("Attempts", item.failures.map(attempt)),
    message?.failure && note(message.failure),
    message?.payload && payloads(message, command),
    message?.reply && excerpt("Reply", message.reply, command),
    message?.error && section("Last error", report(message.error)),
  );
}

function recordPanel(item, trace) {
  const { usage } = item;
  return panel(
    "row",
    [`${item.kind} ${item.name}`, item.failed && badge("failed")],
    sortOf(item) !== "record" &&
      trace.has_transcript &&
      h("div.actions", link(href("transcript", { of: item.message_id }), "Transcript")),
    facts({
      Began: clock(item.began),
      Took: duration(item.ended - item.began),
      Prompt: usage && `${count(usage.prompt_tokens, "token")}, ${number(usage.cache_read_tokens)} cached`,
      Output: usage && count(usage.output_tokens, "token"),
      Cost: usage && cost(usage),
    }),
    excerpt("Details", item.details, `bulkheads trace -v ${trace.id}`),
  );
}
