// The dead-letter queue, a page at a time.

import { get, getOrError } from "../api.js";
import { h } from "../dom.js";
import { ago, clock, count, number, words } from "../format.js";
import { href, hrefWith, redraw, setParams } from "../page.js";
import {
  action,
  badge,
  deadCount,
  empty,
  excerpt,
  facts,
  field,
  link,
  note,
  opener,
  panel,
  report,
  row,
  section,
  table,
  toolbar,
} from "../parts.js";

const FILTERS = { recipient: "Recipient", kind: "Kind", reason: "Reason", trace_id: "Trace id" };

let draft = null; // {id, text}, while a payload is being mended

export default {
  title: "Dead letters",
  badge: deadCount,
  everyMs: () => 2000,

  async load({ id, pages = "", ...filters }) {
    const after = pages.split(".").at(-1);
    const [list, letter] = await Promise.all([
      get("letters", { ...filters, after }),
      id && getOrError("letter", { id }),
    ]);
    return { ...list, id, letter };
  },

  render({ letters, next, id, letter }, params) {
    const columns = ["Died.time", "Message.who", "Reason.reason", "Error", "Attempts.number.minor"];
    const ids = letters.map((item) => item.id);
    const confirm = `Queue the ${count(ids.length, "dead letter")} on this page again?`;
    const fields = Object.entries(FILTERS).map(([param, label]) => field(param, label, { pages: null }));
    return h(
      "div.split",
      h(
        "div.card",
        toolbar(
          "Dead letters",
          h("div.filters", fields),
          ids.length > 1 &&
            action(`Retry these ${ids.length}`, "retry-many", { ids }, { confirm, then: close }),
        ),
        letters.length
          ? h(
              "div.scroll",
              table(
                "letters",
                columns,
                letters.map((item) => line(item, params)),
              ),
            )
          : nothing(params),
        pager(params.pages?.split(".") ?? [], next),
      ),
      params.id && params.id === id && details(letter),
    );
  },
};

function close() {
  draft = null;
  setParams({ id: null });
}

function nothing(params) {
  if (params.pages) return empty("Nothing is left on this page", "Go back to the one before.");
  return Object.keys(FILTERS).some((param) => params[param])
    ? empty("No dead letter matches", "Each filter takes a whole value, such as invalid_payload.")
    : empty("No dead letters", "A message that cannot be handled waits here until it is retried.");
}

/** `pages` has the position that each page so far began after, so that there is a way back. */
function pager(pages, next) {
  if (!pages.length && !next) return null;
  const turn = (to, label) => h("a", { key: label, href: hrefWith({ pages: to.join(".") }) }, label);
  return h(
    "div.pager",
    h("span.quiet", `Page ${pages.length + 1}, oldest first`),
    pages.length > 0 && turn(pages.slice(0, -1), "Older"),
    next && turn([...pages, next], "Newer"),
  );
}

function line(letter, params) {
  return row(
    { key: letter.id, "aria-current": letter.id === params.id && "true" },
    h("td", clock(letter.dead_at), h("span.about", ago(letter.dead_at))),
    h("td", opener(hrefWith({ id: letter.id }), letter.recipient, h("span.kind", `.${letter.kind}`))),
    h(
      "td",
      h(
        "a",
        { href: hrefWith({ reason: letter.reason, pages: null }), tabindex: -1 },
        h("span.badge.bad", letter.reason),
      ),
    ),
    h("td", { title: letter.error }, letter.error),
    h("td.number.minor", number(letter.attempts)),
  );
}

function details(letter) {
  if (letter.failure) return panel("id", "Dead letter", note(letter.failure));
  const { id, payload } = letter;
  const isEditing = draft?.id === id;
  const edit = (text) => {
    draft = text === null ? null : { id, text };
    redraw();
  };
  const editor = () =>
    h("textarea", {
      "aria-label": "Payload",
      spellcheck: "false",
      rows: 10,
      value: draft.text,
      oninput: (event) => edit(event.target.value),
    });
  const body = isEditing ? { id, payload: draft.text } : { id };
  return panel(
    "id",
    [`${letter.recipient}.${letter.kind}`, badge("dead")],
    h(
      "div.actions",
      action(isEditing ? "Retry with this payload" : "Retry", "retry", body, { primary: true, then: close }),
      // Bytes, sets and the like would come back from an editor as something else.
      payload.exact &&
        h(
          "button",
          { onclick: () => edit(isEditing ? null : payload.text) },
          isEditing ? "Discard" : "Edit payload",
        ),
      link(href("traces", { id, row: id }), "Trace"),
    ),
    isEditing ? section("Payload", editor()) : excerpt("Payload", payload, `bulkheads dlq show ${id}`),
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
