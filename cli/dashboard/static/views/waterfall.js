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
  panel,
  report,
  row,
  section,
  table,
  tile,
  toolbar,
} from "../parts.js";

const MAX_INDENTS = 12;
const LEGEND = { wait: "waiting", run: "handler", model: "model", tool: "tool", failure: "failed attempt" };

export function waterfall(trace, chosen, message) {
  const { rows } = trace;
  const began = Math.min(...rows.map((item) => item.began));
  const known = Math.max(...rows.map((item) => item.ended)) - began;
  const age = trace.pending ? Math.max(known, trace.now - began) : known;
  // What is unfinished runs off the edge. An axis that reached the present would squeeze all else to a line.
  const span = known ? Math.min(age, known * 1.2) : age;
  const place = (at) => (100 * (at - began)) / (span || 1);
  const ticks = [0, 1, 2, 3, 4].map((step) => h("span", step ? duration((span * step) / 4) : "0"));
  const grid = table(
    "waterfall",
    ["Step.step", "Took.number.wide", ".chart"],
    rows.map((item) => line(item, place, chosen, trace.now)),
  );
  grid.querySelector("th.chart").append(h("div.axis", ticks));
  const legend = Object.entries(LEGEND).map(([kind, text]) => h("span", h("i", { class: kind }), text));
  const selected = rows.find((item) => item.id === chosen);
  const rest = [
    `${count(trace.left_out, "more row")} are not drawn. For all, run `,
    h("code", `bulkheads trace ${trace.id}`),
  ];
  return [
    tiles(trace, began, age),
    h(
      "div.split",
      h(
        "div.card",
        toolbar(
          [link(href("traces"), "Traces"), h("span.none", " / "), h("code", trace.id)],
          h("div.legend", legend),
        ),
        h("div.scroll", grid, trace.left_out > 0 && note(rest)),
      ),
      selected &&
        (selected.type === "message" ? messagePanel(selected, message) : recordPanel(selected, trace)),
    ),
  ];
}

function tiles({ id, dead, pending, messages, usage }, began, span) {
  const state = dead ? "Failed" : pending ? "Pending" : "Done";
  return h(
    "div.tiles",
    tile("State", state, {
      detail: dead ? `${number(dead)} dead` : pending ? `${number(pending)} unfinished` : "nothing is left",
      tone: dead > 0 && "bad",
      to: dead > 0 && href("letters", { trace_id: id }),
    }),
    tile("Duration", duration(span), { detail: `from ${clock(began)}` }),
    tile("Messages", number(messages)),
    usage.requests > 0 && [
      tile("Tokens", compact(usage.prompt_tokens + usage.output_tokens), {
        detail: count(usage.requests, "model call"),
      }),
      tile("Cost", cost(usage)),
    ],
  );
}

function line(item, place, chosen, now) {
  const bar = (kind, from, to) =>
    h("i", { class: kind, style: { left: `${place(from)}%`, width: `${place(to) - place(from)}%` } });
  const isMessage = item.type === "message";
  const started = isMessage ? item.ended - (item.duration_s ?? 0) : item.began;
  const sort = ["model", "tool"].includes(item.kind) ? item.kind : "record";
  const failure = (attempt) =>
    h("i.failure", {
      class: attempt.free && "free",
      title: attempt.error,
      style: { left: `${place(attempt.at)}%` },
    });
  const isPending = item.state === "pending";
  const bars = isMessage
    ? [
        isPending
          ? h("i.wait.open", { style: { left: `${place(item.began)}%` } })
          : bar("wait", item.began, started),
        item.duration_s !== null && bar("run", started, item.ended),
        item.failures.map(failure),
        item.state === "dead" && !item.failures.length && failure({ at: item.ended, error: item.reason }),
      ]
    : bar(item.failed ? "broken" : sort, item.began, item.ended);
  let took = duration(item.ended - started);
  if (isMessage && item.duration_s === null)
    took = h("span.none", isPending ? `${duration(now - item.began)}…` : "–");
  const to = hrefWith({ row: item.id });
  const label = isMessage
    ? [
        opener(to, item.name, h("span.kind", `.${item.kind}`)),
        item.state !== "handled" &&
          badge(isPending && item.failures.at(-1)?.reason === "parked" ? "parked" : item.state),
        item.attempts > 1 && h("span.about.warn", count(item.attempts, "attempt")),
      ]
    : [
        h("span.tag", { class: sort }, item.kind),
        opener(to, item.name),
        item.failed && badge("failed"),
        item.usage?.prompt_tokens > 0 &&
          h("span.about", `${compact(item.usage.prompt_tokens)} → ${compact(item.usage.output_tokens)}`),
      ];
  return row(
    { key: item.id, class: item.type, "aria-current": item.id === chosen && "true" },
    h("td.step", h("div", { style: { "--depth": Math.min(item.depth, MAX_INDENTS) } }, label)),
    h("td.number", took),
    h("td.chart", h("div.track", bars)),
  );
}

function messagePanel(item, message) {
  const command = `bulkheads trace -v ${item.id}`;
  const attempt = (failure) =>
    h(
      "p.attempt",
      h("strong", failure.free ? "Free retry" : `Attempt ${failure.number}`),
      h("span.about", `${words(failure.reason)}, ${clock(failure.at)}`),
      h("span.why", failure.error),
    );
  return panel(
    "row",
    [`${item.name}.${item.kind}`, badge(item.state)],
    h(
      "div.actions",
      link(href("tree", { name: item.name.split("/")[0] }), "Show in the tree"),
      item.state === "dead" && link(href("letters", { id: item.id }), "Open the dead letter"),
      item.replay_of && link(href("traces", { id: item.replay_of }), "The message that it replays"),
    ),
    facts({
      Id: h("code", item.id),
      From: item.sender,
      Sent: clock(item.began),
      Waited: item.wait_s !== null && duration(item.wait_s),
      Took: item.duration_s !== null && duration(item.duration_s),
      Reason: item.reason && words(item.reason),
    }),
    item.failures.length > 0 && section("Attempts", item.failures.map(attempt)),
    message?.failure && note(message.failure),
    message?.payload && excerpt("Payload", message.payload, command),
    message?.reply && excerpt("Reply", message.reply, command),
    message?.error && section("Last error", report(message.error)),
  );
}

function recordPanel(item, trace) {
  const { usage } = item;
  return panel(
    "row",
    [`${item.kind} ${item.name}`, item.failed && badge("failed")],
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
