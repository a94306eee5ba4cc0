// The questions that wait for a person, and those that were answered.

import { get, getOrError } from "../api.js";
import { h } from "../dom.js";
import { ago, clock } from "../format.js";
import { drafts, href, hrefWith, redraw } from "../page.js";
import {
  action,
  badge,
  choice,
  empty,
  facts,
  field,
  link,
  note,
  numberedPager,
  opener,
  panel,
  row,
  scroller,
  section,
  table,
  toolbar,
} from "../parts.js";

const OPEN = ["Asked.time", "Actor.who", "Question", "Details", "Expires.time.minor"];
const ANSWERED = ["Answered.time", "Actor.who", "Question", "Answer.reason", "Note"];

export default {
  title: "Approvals",
  tone: "asking",
  badge: (node) => (node.approvals_is_more ? `${node.approvals - 1}+` : node.approvals),

  async load({ id, pages = "", ...filters }) {
    const [list, approval] = await Promise.all([
      get("approvals", { ...filters, after: pages.split(".").at(-1) }),
      id && getOrError("approval", { id }),
    ]);
    return { ...list, id, approval, filters, pages };
  },

  render({ approvals, next, id, approval, filters, pages }, params) {
    const rows = approvals.map((item) => line(item, params));
    const resets = { pages: null };
    const which = [
      ["", "Waiting"],
      ["1", "Answered"],
    ];
    return h(
      "div.split",
      h(
        "div.card",
        toolbar(
          "Approvals",
          h("div.filters", field("actor", "Actor", resets), field("word", "Text", resets)),
          choice("answered", which, resets),
        ),
        rows.length
          ? scroller(
              ["approvals", filters, pages],
              table("approvals", filters.answered ? ANSWERED : OPEN, rows),
            )
          : nothing(filters, pages),
        numberedPager(filters.answered ? "Latest first" : "Oldest first", pages, next),
      ),
      params.id && params.id === id && approvalPanel("id", approval),
    );
  },
};

function nothing({ actor, word, answered }, pages) {
  if (actor || word || pages)
    return empty("No approval matches", "Actor takes a whole name, and Text any part.");
  return answered
    ? empty("No answers", "Each is kept for as long as the history is.")
    : empty("Nothing waits for a person", "Work that needs an approval is parked here until you answer.");
}

function line({ id, actor, question, preview, asked_at, expires_at, answer }, params) {
  const at = answer?.at ?? asked_at;
  return row(
    { key: id, "aria-current": id === params.id && "true" },
    h("td", clock(at), h("span.about", ago(at))),
    h("td.main", opener(hrefWith({ id }), actor)),
    h("td.text", { title: question }, question),
    answer
      ? [
          h("td", badge(answer.outcome), h("span.about", answer.by)),
          h("td.text", { title: answer.note }, answer.note),
        ]
      : [h("td.text.quiet", preview), h("td.minor", clock(expires_at))],
  );
}

/** `param` is the one that selects it. */
export function approvalPanel(param, approval) {
  if (approval.failure) return panel(param, "Approval", note(approval.failure));
  const { id, message_id, answer } = approval;
  const lines = approval.arguments.filter((item) => !item.is_block);
  const blocks = approval.arguments.filter((item) => item.is_block);
  const names = blocks.length > 1 && note(`Below, in full: ${blocks.map((item) => item.name).join(", ")}.`);
  return panel(
    param,
    [approval.label || approval.actor, answer && badge(answer.outcome)],
    answer &&
      section(
        "Answer",
        facts({ By: answer.by, When: clock(answer.at) }),
        answer.note && h("p.question.answer", answer.note),
      ),
    section("Question", h("p.question", approval.question)),
    (lines.length > 0 || names) &&
      section(
        "Details",
        h(
          "dl",
          lines.map(({ name, text }) => [h("dt", name), h("dd", h("code", text))]),
        ),
        names,
      ),
    blocks.map(({ name, text }, place) =>
      h("section.part", { key: `block ${place}` }, h("h3.argument", name || "Details"), asText(text)),
    ),
    !answer && answering(id),
    h(
      "div.actions",
      link(href("traces", { id: message_id, row: id }), "Trace"),
      link(href("transcript", { of: message_id }), "Transcript"),
    ),
    facts({
      Id: h("code", id),
      Actor: approval.actor,
      Asked: clock(approval.asked_at),
      Expires: !answer && clock(approval.expires_at),
    }),
  );
}

function asText(text) {
  const isDiff = /^@@ .* @@/m.test(text) && text.length < 200_000;
  const tinted = (line) => h("span", { class: { "+": "added", "-": "removed" }[line[0]] }, line);
  return h("pre", { tabindex: 0 }, isDiff ? text.split(/(?<=\n)/).map(tinted) : text);
}

function answering(id) {
  const body = { id, note: drafts.get(id) ?? "" };
  const oninput = (event) => {
    drafts.set(id, event.target.value);
    redraw();
  };
  const then = () => drafts.delete(id);
  return section(
    "Note",
    h("textarea.remark", { "aria-label": "Note", rows: 3, value: body.note, oninput }),
    h(
      "div.actions.below",
      action("Approve", "approve", body, { primary: true, then }),
      action("Reject", "reject", body, { then }),
    ),
  );
}
