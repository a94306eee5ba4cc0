// The latest traces, or one of them.

import { get, getOrError } from "../api.js";
import { h } from "../dom.js";
import { ago, clock, count, number, words } from "../format.js";
import { href, hrefWith, route } from "../page.js";
import { badge, choice, empty, link, note, opener, row, scroller, table, toolbar } from "../parts.js";
import { waterfall } from "./waterfall.js";

let typed = "";
let latest = null;

export default {
  title: "Traces",
  everyMs: (data) => (data.trace && !data.trace.pending ? 5000 : 2000),

  async load({ id, row: chosen, page, failed }) {
    if (!id) {
      // On a busy node the rows would change under the pointer.
      const isHeld =
        latest?.failed === failed && document.querySelector(".traces tbody:is(:hover, :focus-within)");
      if (!isHeld) latest = { ...(await get("traces", { failed })), failed };
      return { ...latest, isHeld: Boolean(isHeld) };
    }
    const trace = await getOrError("trace", { id, row: chosen, page });
    if (trace.chosen && id !== trace.id && route().params.id === id) {
      // The address of a message or an approval becomes that of its trace, with its row chosen.
      [id, chosen] = [trace.id, trace.chosen.id];
      history.replaceState(null, "", hrefWith({ id, row: chosen }));
    }
    const type = chosen && trace.chosen?.type;
    const details = ["message", "approval"].includes(type) && (await getOrError(type, { id: chosen }));
    return { id, trace, chosen, details };
  },

  render(data, params) {
    if (data.id !== params.id) return h("div.card", empty("Loading…"));
    if (!data.trace) return list(data);
    if (data.trace.failure) {
      return h(
        "div.card",
        empty("This trace cannot be shown", data.trace.failure, " ", link(href("traces"), "All traces")),
      );
    }
    return waterfall(data.trace, params.row, data.chosen === params.row && data.details);
  },
};

function list({ traces, limit, isHeld, failed }) {
  const columns = [
    "Sent.time",
    "First message",
    "State.state",
    "Outcome",
    "Payload",
    "Messages.number.wide",
    "Trace.id.minor",
  ];
  const nothing = failed
    ? empty("No failed traces", "No failed trace has a dead letter in the queue.")
    : empty("No traces", "A message from outside begins one, unless its recipient is not durable.");
  const more = traces.length === limit && note(`These are the latest ${limit}. Search finds older ones.`);
  return h(
    "div.card",
    toolbar(
      ["Traces", isHeld && h("span.about", "held still while you choose")],
      finder(),
      choice("failed", [
        ["", "Latest"],
        ["1", "Failed"],
      ]),
    ),
    traces.length ? scroller(["traces", failed], table("traces", columns, traces.map(line)), more) : nothing,
  );
}

function finder() {
  const onsubmit = (event) => {
    event.preventDefault();
    location.hash = href("traces", { id: typed.trim(), row: typed.trim() });
    typed = "";
  };
  const label = "Open any id";
  const oninput = (event) => (typed = event.target.value);
  return h(
    "form",
    { onsubmit },
    h("input", { type: "search", placeholder: label, "aria-label": label, value: typed, oninput }),
  );
}

function line(trace) {
  return row(
    { key: trace.id },
    h("td", clock(trace.sent_at), h("span.about", ago(trace.sent_at))),
    h("td.main", opener(href("traces", { id: trace.id }), trace.recipient, h("span.kind", `.${trace.kind}`))),
    h("td", badge(trace.state)),
    h(
      "td",
      trace.failed_at
        ? [trace.failed_at, h("span.about", words(trace.reason))]
        : trace.redone > 0 && `${count(trace.redone, "task")} redone`,
    ),
    h("td.text.quiet", { title: trace.preview }, trace.preview),
    h("td.number", number(trace.messages)),
    h("td.id.minor", h("code.quiet", trace.id)),
  );
}
