// The dead-letter queue, a page at a time.

import { get, getOrError } from "../api.js";
import { h } from "../dom.js";
import { ago, clock, count, number, words } from "../format.js";
import { drafts, href, hrefWith, redraw } from "../page.js";
import {
  action,
  badge,
  empty,
  excerpt,
  facts,
  field,
  link,
  note,
  numberedPager,
  opener,
  panel,
  payloads,
  report,
  row,
  scroller,
  section,
  table,
  toolbar,
} from "../parts.js";

const FILTERS = { recipient: "Recipient", kind: "Kind", reason: "Reason", trace_id: "Trace id" };

export default {
  title: "Dead letters",
  badge: (node) => node.dead,
  everyMs: () => 2000,

  async load({ id, pages = "", ...params }) {
    const filters = filtersOf(params);
    const [list, letter] = await Promise.all([
      get("letters", { ...filters, after: pages.split(".").at(-1) }),
      id && getOrError("letter", { id }),
    ]);
    // One that has left the queue is followed to its end.
    const retried = letter?.failure && (await getOrError("message", { id }));
    return { ...list, id, letter, retried, filters, pages };
  },

  render({ letters, next, total, first, through, id, letter, retried, filters, pages }, params) {
    const columns = [
      "Died.time",
      "Message.who",
      "Reason.reason",
      "Error",
      "Payload",
      "Attempts.number.minor",
    ];
    const fields = Object.entries(FILTERS).map(([param, label]) => field(param, label, { pages: null }));
    // Until the answer to a new filter has come, the list is of the old one.
    const isStale = JSON.stringify(filters) !== JSON.stringify(filtersOf(params));
    const named = Object.entries(filters).map(([param, value]) => `${FILTERS[param].toLowerCase()} ${value}`);
    const confirm = `Queue ${count(total, "dead letter")} again${named.length ? `, with ${named.join(" and ")}` : ""}?`;
    const label = isStale ? "Counting…" : `Retry all ${number(total)}${named.length ? " matching" : ""}`;
    const range = letters.length ? `${number(first)} to ${number(first + letters.length - 1)} of ` : "";
    const rows = letters.map((item) => line(item, params));
    return h(
      "div.split",
      h(
        "div.card",
        { class: isStale && "stale" },
        toolbar(
          "Dead letters",
          h("div.filters", fields),
          total > 0 &&
            action(label, "retry-matching", { ...filters, through }, { confirm, disabled: isStale }),
        ),
        rows.length
          ? scroller(["letters", filters, pages], table("letters", columns, rows))
          : nothing(params),
        total > 0 && numberedPager(`${range}${number(total)}, oldest first`, pages, next),
      ),
      params.id && params.id === id && (retried && !retried.failure ? outcome(id, retried) : details(letter)),
    );
  },
};

const filtersOf = (params) =>
  Object.fromEntries(
    Object.keys(FILTERS).flatMap((param) => (params[param]?.trim() ? [[param, params[param].trim()]] : [])),
  );

function outcome(id, message) {
  const command = `bulkheads trace -v ${id}`;
  return panel(
    "id",
    [`${message.recipient}.${message.kind}`, badge(message.state)],
    h(
      "div.actions",
      h("span.quiet", "It has left the queue."),
      link(href("traces", { id, row: id }), "Trace"),
    ),
    payloads(message, command),
    message.reply && excerpt("Reply", message.reply, command),
  );
}

function nothing(params) {
  if (params.pages) return empty("Nothing is left on this page", "Go back to the one before.");
  return Object.keys(FILTERS).some((param) => params[param])
    ? empty("No dead letter matches", "Each filter takes a whole value, such as invalid_payload.")
    : empty("No dead letters", "A message that cannot be handled waits here until it is retried.");
}

function line(letter, params) {
  return row(
    { key: letter.id, "aria-current": letter.id === params.id && "true" },
    h("td", clock(letter.dead_at), h("span.about", ago(letter.dead_at))),
    h("td.main", opener(hrefWith({ id: letter.id }), letter.recipient, h("span.kind", `.${letter.kind}`))),
    h(
      "td",
      h(
        "a",
        { href: hrefWith({ reason: letter.reason, pages: null }), tabindex: -1 },
        h("span.badge.bad", letter.reason),
      ),
    ),
    h("td.text", { title: letter.error }, letter.error),
    h("td.text.quiet", { title: letter.preview }, letter.preview),
    h("td.number.minor", number(letter.attempts)),
  );
}

function details(letter) {
  if (letter.failure) return panel("id", "Dead letter", note(letter.failure));
  const { id, payload } = letter;
  const isEditing = drafts.has(id);
  const edit = (text) => {
    if (text === null) drafts.delete(id);
    else drafts.set(id, text);
    redraw();
  };
  const editor = () =>
    h("textarea", {
      "aria-label": "Payload",
      spellcheck: "false",
      rows: 10,
      value: drafts.get(id),
      oninput: (event) => edit(event.target.value),
    });
  const body = isEditing ? { id, payload: drafts.get(id) } : { id };
  return panel(
    "id",
    [`${letter.recipient}.${letter.kind}`, badge("dead")],
    h(
      "div.actions",
      action(isEditing ? "Retry with this payload" : "Retry", "retry", body, {
        primary: true,
        then: () => edit(null),
      }),
      // Bytes, sets and the like would come back from an editor as something else.
      payload.exact &&
        h(
          "button",
          { onclick: () => edit(isEditing ? null : payload.text) },
          isEditing ? "Discard" : "Edit payload",
        ),
      link(href("traces", { id, row: id }), "Trace"),
    ),
    payloads(letter, `bulkheads dlq show ${id}`, isEditing && editor()),
    section("Error", report(letter.error)),
    section(
      "Details",
      facts({
        Id: h("code", id),
        From: letter.sender,
        Reason: words(letter.reason),
        Attempts: number(letter.attempts),
        Priority: letter.priority,
        Sent: clock(letter.sent_at),
        Died: clock(letter.dead_at),
      }),
    ),
  );
}
