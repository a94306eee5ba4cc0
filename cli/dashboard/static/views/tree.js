// The live supervision tree. Only the rows in sight are drawn, so its size hardly matters.

import { get, getOrError } from "../api.js";
import { h } from "../dom.js";
import { bytes, compact, count, duration, number, rate, sum } from "../format.js";
import { href, hrefWith, redraw } from "../page.js";
import {
  badge,
  choice,
  empty,
  field,
  link,
  none,
  opener,
  row,
  scroller,
  table,
  tile,
  toneOf,
  toolbar,
} from "../parts.js";
import { actorPanel, explain, stateBadge } from "./actor.js";

const rowPx = () => (matchMedia("(max-width: 700px)").matches ? 76 : 36); // as in the style sheet
const SPARE_ROWS = 12;
const MAX_CONCERNS = 3;
const GRAVITY = ["stuck", "failing", "stopped", "restarting", "behind", "paused", "restarted"];
const COLUMNS = [
  "Name.name",
  "State.state",
  "Handling.handling",
  "Waiting.number",
  "Oldest.number.wide.minor",
  "Parked.number.minor",
  "Rate/s.number.minor",
  "Handled.number.minor",
  "Dead.number",
  "Restarts.number",
  "Memory.number.wide.minor",
];

const collapsed = new Set();

export default {
  title: "Tree",
  nodeOf: (data) => data.live,

  async load({ name }) {
    const live = await get("tree");
    return { live, entries: arrange(live.rows), name, actor: name && (await getOrError("actor", { name })) };
  },

  render({ live, entries, name, actor }, params) {
    if (!entries.length) {
      return h("div.card", empty("No tree to show", live.why ?? "The node has not answered yet."));
    }
    const chosen = entries.find((entry) => entry.name === params.name);
    const controls = [
      field("filter", "Filter by name, class or state"),
      choice("only", [
        ["", "All"],
        ["concerns", "Needs attention"],
      ]),
      foldAll(entries),
    ];
    return [
      tiles(
        live,
        entries.filter((entry) => entry.kind === "actor"),
      ),
      live.state === "up" && concerns(entries),
      h(
        "div.split",
        h(
          "div.card",
          { class: live.state !== "up" && "stale" },
          toolbar("Supervision tree", controls),
          list(entries, params),
        ),
        params.name && actorPanel(params.name, chosen, name === params.name ? actor : null),
      ),
    ];
  },
};

/** Link each row to its parent, and give supervisors the sums of what is under them. */
function arrange(rows) {
  const byName = new Map(rows.map((entry) => [entry.name, { ...entry, children: [] }]));
  const entries = [...byName.values()];
  for (const entry of entries) {
    entry.above = byName.get(entry.parent);
    entry.above?.children.push(entry);
  }
  for (const entry of entries.toReversed()) {
    entry.actors = entry.kind === "actor" ? 1 : sum(entry.children, (child) => child.actors);
    entry.troubled = sum(entry.children, (child) => child.troubled + Boolean(child.concern));
    if (entry.kind === "actor") continue;
    for (const figure of ["queued", "parked", "rate", "handled", "dead", "letters", "memory_bytes"]) {
      entry[figure] = sum(entry.children, (child) => child[figure]);
    }
    entry.oldest_wait_s = entry.children.reduce((most, child) => Math.max(most, child.oldest_wait_s ?? 0), 0);
  }
  return entries;
}

function tiles(live, actors) {
  const total = (figure) => sum(actors, (actor) => actor[figure]);
  const oldest = actors.reduce((most, actor) => Math.max(most, actor.oldest_wait_s ?? 0), 0);
  const running = actors.filter((actor) => actor.state === "running").length;
  const crashed = actors.filter((actor) => actor.restarts).length;
  const processes = sum(actors, (actor) => actor.pids.length);
  const measured = live.measured < processes ? `so far ${number(live.measured)} of ` : "";
  const noun = processes === 1 ? "process" : "processes";
  return h(
    "div.tiles",
    { class: live.state !== "up" && "stale" },
    tile("Actors", number(actors.length), { detail: `${number(running)} running` }),
    tile("Messages a second", live.pulse.length ? rate(live.pulse.at(-1)) : "–", {
      detail: `${compact(total("handled"))} handled`,
      chart: sparkline(live.pulse),
    }),
    tile("Waiting", compact(total("queued")), {
      detail: oldest ? `oldest ${duration(oldest)}` : "none is due",
    }),
    tile("Restarts", compact(total("restarts")), {
      detail: crashed ? `of ${count(crashed, "actor")}` : "none",
      to: href("crashes"),
    }),
    tile("Dead letters", compact(live.dead), {
      detail: live.dead ? "inspect and retry" : "none",
      tone: live.dead > 0 && "bad",
      to: href("letters"),
    }),
    tile("Memory", bytes(total("memory_bytes")), { detail: `${measured}${number(processes)} ${noun}` }),
  );
}

function sparkline(values) {
  if (values.length < 2) return null;
  const top = Math.max(...values) * 1.1 || 1;
  const points = values.map(
    (value, place) => `${(100 * place) / (values.length - 1)} ${29 - (28 * value) / top}`,
  );
  return h(
    "svg.sparkline",
    { viewBox: "0 0 100 30", preserveAspectRatio: "none", "aria-hidden": "true" },
    h("path.area", { d: `M0 30L${points.join("L")}L100 30Z` }),
    h("path.line", { d: `M${points.join("L")}` }),
  );
}

function concerns(entries) {
  const found = entries.filter((entry) => entry.concern);
  if (!found.length) return null;
  found.sort((one, other) => GRAVITY.indexOf(one.concern) - GRAVITY.indexOf(other.concern));
  const item = (entry) =>
    h(
      "a.concern",
      { key: entry.name, class: toneOf(entry.concern) ?? "bad", href: hrefWith({ name: entry.name }) },
      h("span.what", h("strong", entry.name), h("span.word", entry.concern)),
      h("span.why", { title: explain(entry) }, explain(entry)),
    );
  const others = found.length - MAX_CONCERNS;
  return h(
    "section.concerns",
    { "aria-label": "Needs attention" },
    found.slice(0, MAX_CONCERNS).map(item),
    others > 0 && h("a.others", { href: hrefWith({ only: "concerns" }) }, `${number(others)} more`),
  );
}

function foldAll(entries) {
  const inner = entries.filter((entry) => entry.above && entry.children.length);
  const onclick = () => {
    if (collapsed.size) collapsed.clear();
    else inner.forEach((entry) => collapsed.add(entry.name));
    redraw();
  };
  return inner.length > 0 && h("button", { onclick }, collapsed.size ? "Expand all" : "Collapse all");
}

/** The rows that pass the filter, under their supervisors. `guides` says which levels go on below a row. */
function visible(entries, { filter = "", only }) {
  const wanted = filter.trim().toLowerCase();
  const kept = new Set();
  for (const entry of entries) {
    const text =
      `${entry.name} ${entry.actor ?? ""} ${entry.state} ${entry.concern ?? ""} ${entry.paused ? "paused" : ""}`.toLowerCase();
    if (!text.includes(wanted) || (only && !entry.concern)) continue;
    for (let step = entry; step && !kept.has(step); step = step.above) kept.add(step);
  }
  const rows = [];
  const visit = (entry, guides) => {
    const isOpen = Boolean(wanted || only) || !collapsed.has(entry.name);
    rows.push({ entry, guides, isOpen });
    const children = isOpen ? entry.children.filter((child) => kept.has(child)) : [];
    children.forEach((child, place) => visit(child, [...guides, place < children.length - 1]));
  };
  entries.filter((entry) => !entry.above && kept.has(entry)).forEach((root) => visit(root, []));
  return rows;
}

function list(entries, params) {
  const rows = visible(entries, params);
  if (!rows.length) {
    return params.filter
      ? empty("Nothing matches", "No name, class or state has that text.")
      : empty("Nothing needs attention", "No actor is stuck, failing, behind or paused.");
  }
  const inSight = Math.ceil(innerHeight / rowPx());
  const scrolled = Math.floor(
    (document.querySelector(".scroll:has(> table.tree)")?.scrollTop ?? 0) / rowPx(),
  );
  const first = Math.max(0, Math.min(scrolled, rows.length - inSight) - SPARE_ROWS);
  const drawn = rows.slice(first, first + inSight + 2 * SPARE_ROWS);
  const gap = (key, size) =>
    h("tr.gap", { key, "aria-hidden": "true", style: { height: `${size * rowPx()}px` } });
  const body = [
    gap("gap/above", first),
    drawn.map((item) => line(item, params.name)),
    gap("gap/below", rows.length - first - drawn.length),
  ];
  const onscroll = ({ target }) => {
    if (Math.abs(target.scrollTop / rowPx() - scrolled) > SPARE_ROWS / 2) redraw();
  };
  return Object.assign(scroller("tree", table("tree", COLUMNS, body)), { onscroll });
}

function line({ entry, guides, isOpen }, chosen) {
  const figure = (selector, value, format, tone) =>
    h(selector, { class: tone }, value ? format(value) : none());
  const guide = (goesOn, level) =>
    h("span.guide", { class: level < guides.length - 1 ? goesOn && "bar" : goesOn ? "fork" : "corner" });
  const letters = (total) =>
    entry.kind === "actor"
      ? link(href("letters", { recipient: entry.name }), compact(total))
      : compact(total);
  const tone = entry.concern && (toneOf(entry.concern) ?? "bad");
  return row(
    {
      key: entry.name,
      class: `${entry.kind} ${tone ?? ""}`,
      "aria-current": entry.name === chosen && "true",
    },
    h(
      "td.name",
      h(
        "div",
        guides.map(guide),
        entry.kind === "supervisor" && folder(entry, isOpen),
        opener(hrefWith({ name: entry.name }), entry.name),
        h("span.about", about(entry)),
      ),
    ),
    h("td", stateBadge(entry)),
    h("td", doing(entry, isOpen)),
    figure("td.number", entry.queued, compact),
    figure("td.number.minor", entry.oldest_wait_s, duration, entry.behind && "warn"),
    figure("td.number.minor", entry.parked, compact),
    figure("td.number.minor", entry.rate, rate),
    figure("td.number.minor", entry.handled, compact),
    figure("td.number.letters", entry.letters, letters, entry.letters > 0 && "bad"),
    figure("td.number.optional.restarts", entry.restarts, compact, entry.concern === "restarted" && "warn"),
    figure("td.number.minor", entry.memory_bytes, bytes),
  );
}

function folder({ name }, isOpen) {
  const onclick = () => {
    if (!collapsed.delete(name)) collapsed.add(name);
    redraw();
  };
  return h("button.folder", {
    onclick,
    "aria-expanded": String(isOpen),
    "aria-label": `Children of ${name}`,
  });
}

function about(entry) {
  if (entry.kind === "supervisor") return entry.strategy;
  const kind = entry.actor.split(":").at(-1);
  if (entry.keyed) return `${kind} · keyed, ${number(entry.pids.length)} live`;
  return entry.pids.length > 1 ? `${kind} × ${entry.pids.length}` : kind;
}

function doing(entry, isOpen) {
  if (entry.kind === "supervisor") {
    if (isOpen) return null;
    const trouble = entry.troubled > 0 && badge(`${number(entry.troubled)} to look at`, "bad");
    return [h("span.quiet", count(entry.actors, "actor")), " ", trouble];
  }
  const [longest] = entry.handling;
  if (!longest) return h("span.none", entry.state === "running" ? "idle" : "–");
  const key = entry.keyed && longest.recipient.slice(entry.name.length + 1);
  return h(
    "div.doing",
    h("code", key ? `${longest.kind} (${key})` : longest.kind),
    h("span", { class: longest.stuck ? "bad" : "quiet" }, duration(longest.for_s)),
    entry.handling_count > 1 && h("span.none", `+${number(entry.handling_count - 1)}`),
  );
}
