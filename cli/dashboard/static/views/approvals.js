// The questions that wait for a person.

import { get, getOrError } from "../api.js";
import { h } from "../dom.js";
import { ago, clock } from "../format.js";
import { href, hrefWith, redraw, setParams } from "../page.js";
import {
  action,
  empty,
  excerpt,
  facts,
  link,
  note,
  opener,
  panel,
  row,
  section,
  table,
  toolbar,
} from "../parts.js";

const COLUMNS = ["Asked.time", "Actor.who", "Question", "Expires.time.minor"];

let draft = {}; // {id, text}, so that a note never goes with another approval

export default {
  title: "Approvals",
  tone: "asking",
  badge: (node) => (node.approvals_is_more ? `${node.approvals - 1}+` : node.approvals),

  async load({ id }) {
    const [list, approval] = await Promise.all([get("approvals"), id && getOrError("approval", { id })]);
    return { ...list, id, approval };
  },

  render({ approvals, more, id, approval }, params) {
    const rows = approvals.map((item) => line(item, params));
    return h(
      "div.split",
      h(
        "div.card",
        toolbar("Approvals"),
        rows.length
          ? h("div.scroll", table("approvals", COLUMNS, rows))
          : empty("Nothing waits for a person", "Work that needs an approval is parked here until you answer."),
        more && h("div.pager", h("span.quiet", `These are the oldest ${rows.length}.`)),
      ),
      params.id && params.id === id && details(approval),
    );
  },
};

function line({ id, actor, question, asked_at, expires_at }, params) {
  return row(
    { key: id, "aria-current": id === params.id && "true" },
    h("td", clock(asked_at), h("span.about", ago(asked_at))),
    h("td", opener(hrefWith({ id }), actor)),
    h("td", { title: question }, question),
    h("td.minor", clock(expires_at)),
  );
}

function details(approval) {
  if (approval.failure) return panel("id", "Approval", note(approval.failure));
  const { id, message_id } = approval;
  const body = { id, note: draft.id === id ? draft.text : "" };
  const oninput = (event) => {
    draft = { id, text: event.target.value };
    redraw();
  };
  const then = () => setParams({ id: null });
  return panel(
    "id",
    approval.actor,
    section("Question", h("p.question", approval.question)),
    approval.details && excerpt("Details", approval.details, `bulkheads approvals ${id}`),
    section("Note", h("textarea.remark", { "aria-label": "Note", rows: 3, value: body.note, oninput })),
    h(
      "div.actions",
      action("Approve", "approve", body, { primary: true, then }),
      action("Reject", "reject", body, { then }),
      link(href("traces", { id: message_id, row: message_id }), "Trace"),
    ),
    facts({ Id: h("code", id), Asked: clock(approval.asked_at), Expires: clock(approval.expires_at) }),
  );
}
