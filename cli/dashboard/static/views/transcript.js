// What was said to a model and by it, as a conversation.

import { download, get } from "../api.js";
import { h } from "../dom.js";
import { bytes, clock, count } from "../format.js";
import { href, hrefWith, notify, redraw } from "../page.js";
import { empty, link, pager, scroller, toolbar } from "../parts.js";

const IMAGES = ["image/png", "image/jpeg", "image/gif", "image/webp"];
const FOLDED = ["system", "tools", "thinking"];
const AS_CODE = ["tools", "call", "result"];

let whole = new Map(); // entries that were fetched whole, by id
const opened = new Set();

export default {
  title: "Transcript",
  isHidden: true,

  async load({ of, end }) {
    const page = await get("transcript", { of, end });
    whole = new Map(page.entries.filter(({ id }) => whole.has(id)).map(({ id }) => [id, whole.get(id)]));
    for (const { id, kind, name } of page.entries) {
      if (kind === "file" && IMAGES.includes(name) && !whole.has(id)) fetchWhole(of, id);
    }
    return { ...page, of, end };
  },

  render({ entries, earlier, of, end }, { find }) {
    const save = () => download("export", { of }, "transcript.jsonl").catch(report);
    const wanted = find?.trim().toLowerCase();
    const found =
      wanted &&
      entries.find(({ kind, text }) => !FOLDED.includes(kind) && text.toLowerCase().includes(wanted));
    const turns = entries.map((entry, place) => [
      heading(entry, entries[place - 1], of),
      bubble(whole.get(entry.id) ?? entry, of, entry === found),
    ]);
    const list = scroller(["transcript", of, end], h("div.conversation", turns));
    list.dataset.follows = "";
    return h(
      "div.card.reading",
      toolbar(
        ["Transcript of ", h("code", of)],
        entries.length > 0 && h("button", { onclick: save }, "Export"),
      ),
      entries.length
        ? list
        : empty("No transcript", "What a model is told and says appears here as it happens."),
      pager(
        end ? "Earlier entries" : "Live",
        earlier > 0 && ["Earlier", hrefWith({ end: earlier })],
        end && ["Latest", hrefWith({ end: null })],
      ),
    );
  },
};

const report = (error) => notify({ text: error.message, failed: true });

function fetchWhole(of, id) {
  whole.set(id, undefined);
  get("entry", { of, id }).then((entry) => whole.set(id, entry) && redraw(), report);
}

function heading({ id, at, actor, message_id, thread }, before, of) {
  if (before?.message_id === message_id && before.thread === thread) return null;
  return h(
    "p.turn",
    { key: `turn ${id}` },
    actor === of ? actor : link(href("transcript", { of: actor }), actor),
    h("span.about", clock(at)),
    link(href("traces", { id: message_id, row: message_id }), "Trace"),
  );
}

function bubble(entry, of, isFound) {
  const { id, kind, name, failed } = entry;
  const isOpen = !FOLDED.includes(kind) || opened.has(id);
  const toggle = () => {
    if (!opened.delete(id)) opened.add(id);
    redraw();
  };
  return h(
    "article.entry",
    { key: id, class: `${kind} ${failed ? "bad" : ""}`, "aria-current": isFound && "true" },
    h(
      "header",
      h("span.tag", failed ? `${kind}, failed` : kind),
      h("span.quiet", name),
      FOLDED.includes(kind) &&
        h("button.plain", { onclick: toggle, "aria-expanded": String(isOpen) }, isOpen ? "Hide" : "Show"),
    ),
    isOpen && (kind === "file" ? file(entry, of) : h(AS_CODE.includes(kind) ? "pre" : "p.said", entry.text)),
    isOpen &&
      entry.more > 0 &&
      h("button.plain", { onclick: () => fetchWhole(of, id) }, `Show ${count(entry.more, "more character")}`),
  );
}

function file({ id, name, size, data }, of) {
  if (data && IMAGES.includes(name)) return h("img", { src: `data:${name};base64,${data}`, alt: name });
  const save = () =>
    download("file", { of, id }, name === "application/pdf" ? "file.pdf" : "file").catch(report);
  return h("button", { onclick: save }, `Save ${bytes(size)}`);
}
