// A keyed child's keys, each with its state.

import { get, getOrError } from "../api.js";
import { h } from "../dom.js";
import { count } from "../format.js";
import { href, hrefWith, setParams } from "../page.js";
import {
  action,
  empty,
  excerpt,
  field,
  link,
  note,
  opener,
  pager,
  panel,
  row,
  scroller,
  table,
  toolbar,
} from "../parts.js";

export default {
  title: "Keys",
  isHidden: true,
  everyMs: () => 5000,

  async load({ name, after, address }) {
    const [list, stored] = await Promise.all([
      get("keys", { name, after }),
      address && getOrError("state", { name: address }),
    ]);
    return { ...list, name, after, address, stored };
  },

  render({ keys, next, name, after, address, stored }, params) {
    const line = (item) =>
      row(
        { key: item.address, "aria-current": item.address === params.address && "true" },
        h("td.main", opener(hrefWith({ address: item.address }), item.key || h("span.none", "(empty)"))),
      );
    return h(
      "div.split",
      h(
        "div.card",
        toolbar(
          [link(href("tree", { name }), name), h("span.none", " / "), "Keys"],
          field("after", "After the key"),
        ),
        keys.length
          ? scroller(["keys", name, after], table("keys", ["Key"], keys.map(line)))
          : empty("No keys", "A key is listed while it has state, a transcript, mail or a dead letter."),
        pager(
          count(keys.length, "key"),
          after && ["First", hrefWith({ after: null })],
          next !== null && ["Next", hrefWith({ after: next })],
        ),
      ),
      params.address && params.address === address && details(address, stored),
    );
  },
};

function details(address, { failure, state, has_transcript }) {
  if (failure) return panel("address", address, note(failure));
  const confirm = `Erase ${address}? Its mail is cancelled, and its state, history, logs and files are removed for good.`;
  return panel(
    "address",
    address,
    h(
      "div.actions",
      has_transcript && link(href("transcript", { of: address }), "Transcript"),
      link(href("search", { actor: address }), "Messages"),
      link(href("letters", { recipient: address }), "Dead letters"),
      action("Erase", "erase", { address }, { confirm, then: () => setParams({ address: null }) }),
    ),
    state ? excerpt("State", state, `bulkheads state ${address}`) : note("It has no stored state."),
  );
}
