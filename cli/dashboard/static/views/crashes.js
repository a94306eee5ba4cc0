// Crashes and their like, on a time line for each actor and as a list.

import { get, getOrError } from "../api.js";
import { h } from "../dom.js";
import { ago, clock, number, words } from "../format.js";
import { href, hrefWith } from "../page.js";
import {
  badge,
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
  scroller,
  section,
  table,
  toneOf,
  toolbar,
} from "../parts.js";

const MAX_LANES = 6;
const MIN_SPAN_S = 60;

export default {
  title: "Crashes",
  everyMs: () => 2000,

  async load({ name, id }) {
    const [list, crash] = await Promise.all([get("crashes", { name }), id && getOrError("crash", { id })]);
    return { ...list, name, id, crash };
  },

  render({ events, more, name, id, crash }, params) {
    const title = more ? `The latest ${number(events.length)} crashes` : "Crashes";
    const columns = ["When.time", "Actor.who", "Event.state", "Report"];
    const nothing = params.name
      ? empty("No crashes under that name", "The filter takes the whole name of an actor or a supervisor.")
      : empty("No crashes", "When an actor dies or a supervisor gives up, the report appears here.");
    return h(
      "div.split",
      h(
        "div.card",
        toolbar(title, field("name", "Actor")),
        events.length
          ? [
              lanes(events, params),
              scroller(
                ["crashes", name],
                table(
                  "crashes",
                  columns,
                  events.map((event) => line(event, params)),
                ),
              ),
            ]
          : nothing,
      ),
      params.id && params.id === id && details(crash),
    );
  },
};

const owner = (event) => event.name.split("/")[0] || "(the node)";

function lanes(events, params) {
  const now = Math.max(Date.now() / 1000, events[0].at);
  const span = Math.max(MIN_SPAN_S, (now - events.at(-1).at) * 1.03);
  const groups = [...Map.groupBy(events, owner)].sort((one, other) => other[1].length - one[1].length);
  if (groups.length > MAX_LANES) {
    const rest = groups.splice(MAX_LANES - 1);
    groups.push([`${number(rest.length)} others`, rest.flatMap(([, items]) => items)]);
  }
  // The list below has the same links, so these are not stops for the keyboard.
  const mark = (event) =>
    h("a.mark", {
      key: event.id,
      class: `${toneOf(event.kind)} ${String(event.id) === params.id ? "chosen" : ""}`,
      href: hrefWith({ id: event.id }),
      title: `${clock(event.at)} ${event.text}`,
      tabindex: -1,
      style: { left: `${100 - (100 * (now - event.at)) / span}%` },
    });
  const lane = ([name, items]) =>
    h(
      "div.lane",
      { key: name },
      h("span.who", name),
      h("div.track", items.map(mark)),
      h("span.quiet", number(items.length)),
    );
  const ticks = [4, 3, 2, 1].map((step) => h("span", clock(now - (span * step) / 4)));
  return h(
    "div.lanes",
    { "aria-hidden": "true" },
    groups.map(lane),
    h("div.lane", h("span"), h("div.axis", ticks, h("span", "now"))),
  );
}

function line(event, params) {
  return row(
    { key: event.id, "aria-current": String(event.id) === params.id && "true" },
    h("td", clock(event.at), h("span.about", ago(event.at))),
    h("td.main", opener(hrefWith({ id: event.id }), event.name || owner(event))),
    h("td", badge(event.kind)),
    h("td.text", { title: event.text }, gist(event)),
  );
}

/** The cause first, since the end of a long line is out of sight. */
function gist({ kind, text, message_id: id }) {
  const colon = text.indexOf(": ");
  if (kind !== "crashed" || colon < 0) return text;
  return [
    text.slice(colon + 2),
    h(
      "span.about",
      text
        .slice(0, colon)
        .replace(` ${id}`, "")
        .replace(/^crashed ?/, ""),
    ),
  ];
}

function details(crash) {
  if (crash.failure) return panel("id", "Crash", note(crash.failure));
  return panel(
    "id",
    [crash.name || owner(crash), badge(crash.kind)],
    h(
      "div.actions",
      crash.name && link(href("tree", { name: owner(crash) }), "Show in the tree"),
      crash.message_id &&
        link(href("traces", { id: crash.message_id, row: crash.message_id }), "Trace its message"),
    ),
    section("Report", report(crash.text)),
    crash.traceback && section("Traceback", report(crash.traceback)),
    crash.payload &&
      excerpt(
        crash.is_edited ? "Payload then, edited since" : "Payload",
        crash.payload,
        `bulkheads trace -v ${crash.message_id}`,
      ),
    section(
      "Details",
      facts({
        When: `${clock(crash.at)}, ${ago(crash.at)}`,
        Reason: crash.reason && words(crash.reason),
        Pid: crash.pid,
        "Exit code": crash.exit_code,
      }),
    ),
  );
}
