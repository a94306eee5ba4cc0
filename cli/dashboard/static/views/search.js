// Finding a message by a word, an id or its particulars.

import { get } from "../api.js";
import { h } from "../dom.js";
import { ago, clock, count, percent } from "../format.js";
import { href, hrefWith, refresh } from "../page.js";
import { badge, empty, field, opener, pager, row, scroller, select, table, toolbar } from "../parts.js";

const FIELDS = { actor: "Actor", kind: "Kind", since: "Since, as 2h", until: "Until" };
const STATES = "queued delayed running retrying parked handled forwarded dead cancelled".split(" ");
const COLUMNS = ["Sent.time", "Message.who", "State.state", "In.narrow", "Text"];

const FRESH_MS = 5000;

// The server keeps what it has found for each run, so that later pages follow on from the first.
let run = 0;
let loadedAt = 0;

export default {
  title: "Search",
  everyMs: (data) => (data.searched === null ? 60_000 : 50),

  async load(params) {
    if (!params.page && Date.now() - loadedAt > FRESH_MS) run = Date.now();
    const found = await get("search", { ...params, run });
    loadedAt = Date.now();
    return { ...found, params };
  },

  render({ matches, page, more, total, searched, params }, asked, _, failure) {
    const resets = { page: null };
    const onsubmit = (event) => {
      event.preventDefault();
      run = Date.now();
      refresh();
    };
    const form = h(
      "form.filters",
      { onsubmit },
      field("word", "A word, a number or an id", resets, "wide"),
      Object.entries(FIELDS).map(([param, label]) => field(param, label, resets)),
      select("state", "Any state", STATES, resets),
      h("button", "Search again"),
    );
    const nothing =
      searched === null
        ? empty("No message matches", "Payloads, replies, errors and transcripts were read.")
        : null;
    let status = total === null ? `Page ${page}` : count(total, "message");
    if (searched !== null) status = [h("progress", { value: searched }), ` Searched ${percent(searched)}`];
    const lines = matches.map((match) => line(match, params.word));
    return h(
      "div.card",
      { class: JSON.stringify(asked) !== JSON.stringify(params) && "stale" },
      toolbar("Search", form),
      !failure && (lines.length ? scroller(["search", params], table("matches", COLUMNS, lines)) : nothing),
      pager(
        status,
        page > 1 && ["Newer", hrefWith({ page: page - 1 })],
        more && ["Older", hrefWith({ page: page + 1 })],
      ),
    );
  },
  blank: { matches: [], page: 1, total: 0, searched: null, params: {} },
};

function line(match, word) {
  const to =
    match.where === "transcript"
      ? href("transcript", { of: match.id, find: word })
      : href("traces", { id: match.id, row: match.where === "id" ? word.trim() : match.id });
  return row(
    { key: match.id },
    h("td", clock(match.sent_at), h("span.about", ago(match.sent_at))),
    h("td.main", opener(to, match.recipient, match.kind && h("span.kind", `.${match.kind}`))),
    h("td", badge(match.state)),
    h("td.quiet", match.where),
    h("td.text", { title: match.line }, match.line),
  );
}
