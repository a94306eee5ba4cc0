// One actor or supervisor: what is wrong with it, and the means to put that right.

import { h } from "../dom.js";
import { bytes, clock, count, duration, number, rate } from "../format.js";
import { href } from "../page.js";
import { action, badge, excerpt, facts, link, note, panel, progressBar, report, section } from "../parts.js";

export function stateBadge(entry) {
  const state = entry.state === "running" && entry.concern ? entry.concern : entry.state;
  const main = entry.concern === "stopped" ? badge("stopped", "bad") : badge(state);
  return [main, entry.paused && state !== "paused" && badge("paused")];
}

/** Why it needs attention, in a sentence. */
export function explain(entry) {
  const queued = entry.queued - entry.parked;
  const waiting = `${count(queued, "message")} waiting`;
  const [longest] = entry.handling;
  switch (entry.concern) {
    case "stuck":
      return `Handling ${longest.kind} for ${duration(longest.for_s)}${queued ? `, with ${waiting}` : ""}`;
    case "behind":
      return entry.waiting_for ?? `${waiting}, the oldest for ${duration(entry.oldest_wait_s)}`;
    case "paused":
      return `${waiting} until it is resumed`;
    case "stopped":
      return [queued && waiting, entry.last_error].filter(Boolean).join(". ");
    default:
      return entry.last_error || waiting;
  }
}

export function actorPanel(name, entry, details) {
  if (!entry) return panel("name", name, note("The tree has no child of this name now."));
  const isActor = entry.kind === "actor";
  const isPaused = entry.paused;
  const confirm = !isActor && `Restart ${name} and its ${count(entry.actors, "actor")}?`;
  const isRoot = !entry.above;
  return panel(
    "name",
    [name, stateBadge(entry)],
    h(
      "div.actions",
      !isRoot && action(entry.state === "stopped" ? "Start" : "Restart", "restart", { name }, { confirm }),
      isActor && !isPaused && action("Pause", "pause", { name }),
      isPaused && action("Resume", "resume", { name }, { primary: true }),
      link(href("crashes", { name }), "Crashes"),
      isActor && link(href("letters", { recipient: name }), "Dead letters"),
      isActor && link(href("search", { actor: name }), "Messages"),
      entry.keyed && link(href("keys", { name }), "Keys"),
      details?.has_transcript && link(href("transcript", { of: name }), "Transcript"),
    ),
    entry.waiting_for && note(entry.waiting_for),
    entry.handling.length > 0 &&
      section(
        entry.handling_count > entry.handling.length
          ? `Handling ${number(entry.handling_count)}, the longest first`
          : "Handling",
        entry.handling.map((item) => handling(item, entry, details?.progress)),
      ),
    details?.stacks?.map(({ pid, actor, text }) =>
      section(`Where ${actor} is, in process ${pid}`, report(text)),
    ),
    details?.state && excerpt("State", details.state, `bulkheads state ${name}`),
    section("Details", facts(isActor ? actorFacts(entry) : supervisorFacts(entry))),
    entry.last_error && section("Last error", report(details?.last_error || entry.last_error)),
    details?.output?.length > 0 && section("Latest output, newest first", report(output(details.output))),
  );
}

const output = (lines) =>
  lines
    .map(({ at, text }) => `${clock(at)} ${text}`)
    .reverse()
    .join("\n");

function handling(item, entry, progress) {
  const confirm = `Cancel this ${item.kind} message? Its handler is stopped, and it does not run again.`;
  return h(
    "div.held",
    { key: item.message_id },
    h(
      "span",
      h("code", item.kind),
      h("span", { class: item.stuck ? "bad" : "quiet" }, ` for ${duration(item.for_s)}`),
      entry.keyed && h("span.quiet", ` as ${item.recipient}`),
    ),
    link(href("traces", { id: item.message_id, row: item.message_id }), "Trace"),
    action("Cancel", "cancel", { id: item.message_id }, { confirm }),
    progressBar(progress?.[item.message_id]),
  );
}

function actorFacts(entry) {
  const waiting = [
    number(entry.queued),
    entry.oldest_wait_s && `oldest ${duration(entry.oldest_wait_s)}`,
    entry.parked && `${number(entry.parked)} parked`,
  ];
  return {
    Class: h("code", entry.actor),
    [entry.keyed ? "Processes" : "Pids"]: entry.keyed ? number(entry.pids.length) : entry.pids.join(", "),
    Concurrency: entry.concurrency > 1 && number(entry.concurrency),
    Waiting: waiting.filter(Boolean).join(", "),
    Handled: `${number(entry.handled)}${entry.rate ? `, at ${rate(entry.rate)} a second` : ""}`,
    "Given up on": `${number(entry.dead)}, and ${count(entry.letters, "dead letter")} now`,
    Restarts: `${number(entry.restarts)} (${entry.restart})`,
    Memory: entry.memory_bytes && bytes(entry.memory_bytes),
  };
}

function supervisorFacts(entry) {
  return {
    Strategy: h("code", entry.strategy),
    "Gives up":
      entry.max_restarts === null
        ? "never"
        : `past ${count(entry.max_restarts, "restart")} in ${entry.period_s} s`,
    Actors: number(entry.actors),
    Restarts: `${number(entry.restarts)} (${entry.restart})`,
    Memory: bytes(entry.memory_bytes),
  };
}
