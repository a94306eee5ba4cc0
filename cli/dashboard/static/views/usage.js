// Tokens and cost, by agent or by model.

import { get } from "../api.js";
import { h } from "../dom.js";
import { clock, compact, cost, count, number, percent } from "../format.js";
import { hrefWith } from "../page.js";
import {
  choice,
  empty,
  facts,
  none,
  note,
  opener,
  panel,
  row,
  scroller,
  section,
  table,
  tile,
  toolbar,
} from "../parts.js";

const PARTS = new Map([
  ["system", "System prompt"],
  ["tools", "Tool definitions"],
  ["messages", "Messages"],
]);
const LEGEND = { cached: "cached prompt", run: "other prompt", model: "output" };
const FIGURES = [
  "Requests.number",
  "Failed.number.minor",
  "Prompt.number",
  "Output.number",
  "Cached.number.minor",
  "Cost.number.wide",
];

const ORDERS = {
  Agent: "name",
  Model: "name",
  Tokens: "tokens",
  Requests: "requests",
  Failed: "failed_requests",
  Prompt: "prompt_tokens",
  Output: "output_tokens",
  Cached: "cache_hit_rate",
  Cost: "",
};

const tokens = (used) => used.prompt_tokens + used.output_tokens;

export default {
  title: "Tokens",
  everyMs: (data) => (data.complete ? 3000 : 200),
  load: ({ sort }) => get("usage", { sort }),

  render({ complete, since, total, agents, models }, { by, name, sort = "" }) {
    const progress =
      !complete && h("p.banner.info", "Still adding up the journal. These figures are not final.");
    if (!total.requests) {
      return [
        progress,
        h(
          "div.card",
          empty("No model calls", "When an agent asks a model, its tokens and cost appear here."),
        ),
      ];
    }
    const { rows, left_out: leftOut } = by ? models : agents;
    const chosen = rows.find((used) => used.name === name);
    const columns = [by ? "Model.who" : "Agent.who", "Tokens", ...FIGURES];
    return [
      progress,
      h(
        "div.tiles",
        tile("Cost", cost(total), {
          detail: total.cost_usd === null ? "some calls had no price" : `since ${clock(since)}`,
        }),
        tile("Requests", compact(total.requests), { detail: `${number(total.failed_requests)} failed` }),
        tile("Prompt tokens", compact(total.prompt_tokens), {
          detail: `${percent(total.cache_hit_rate)} from the cache`,
        }),
        tile("Output tokens", compact(total.output_tokens)),
        tile("Peak context", compact(total.peak_context_tokens), { detail: "the largest prompt" }),
      ),
      h(
        "div.split",
        h(
          "div.card",
          toolbar(
            "Tokens and cost",
            h(
              "div.legend",
              Object.entries(LEGEND).map(([kind, text]) => h("span", h("i", { class: kind }), text)),
            ),
            choice("by", [
              ["", "By agent"],
              ["model", "By model"],
            ]),
          ),
          scroller(
            ["usage", by, sort],
            table(
              "usage",
              columns,
              rows.map((used) => line(used, Math.max(...rows.map(tokens)), name)),
              (label) => heading(label, sort),
            ),
            leftOut > 0 && note(`The totals include ${count(leftOut, "more row")}.`),
          ),
        ),
        chosen && details(chosen),
      ),
    ];
  },
};

function heading(label, sort) {
  const isChosen = ORDERS[label] === sort;
  return h(
    "a.sort",
    { href: hrefWith({ sort: ORDERS[label] }), class: isChosen && "chosen", title: "Sort by this" },
    label,
  );
}

function line(used, most, chosen) {
  const piece = (kind, size) =>
    size > 0 && h("i", { class: kind, style: { width: `${(100 * size) / most}%` } });
  const fresh = used.prompt_tokens - used.cache_read_tokens;
  return row(
    { key: used.name, "aria-current": used.name === chosen && "true" },
    h("td.main", { title: used.name }, opener(hrefWith({ name: used.name }), used.name)),
    h(
      "td.bars",
      h(
        "div.stack",
        piece("cached", used.cache_read_tokens),
        piece("run", fresh),
        piece("model", used.output_tokens),
      ),
    ),
    h("td.number", compact(used.requests)),
    h("td.number.minor", used.failed_requests ? h("span.bad", compact(used.failed_requests)) : none()),
    h("td.number", compact(used.prompt_tokens)),
    h("td.number", compact(used.output_tokens)),
    h("td.number.minor", percent(used.cache_hit_rate)),
    h("td.number", h("strong", cost(used))),
  );
}

function details(used) {
  const label = (part) => PARTS.get(part) ?? part.replace(/^tool:/, "Results of ");
  const shares = used.parts.map(([part, size]) => [label(part), percent(size / (used.prompt_tokens || 1))]);
  return panel(
    "name",
    used.name,
    facts({
      Cost: cost(used),
      Requests: `${number(used.requests)}, ${number(used.failed_requests)} failed`,
      Prompt: `${count(used.prompt_tokens, "token")}, ${percent(used.cache_hit_rate)} cached`,
      Output: count(used.output_tokens, "token"),
      "Peak context": count(used.peak_context_tokens, "token"),
    }),
    shares.length > 0 && section("Shares of the prompt, estimated", facts(Object.fromEntries(shares))),
  );
}
