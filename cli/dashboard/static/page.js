// What views may ask of the page: its address, actions and redrawing. The address holds all that a link needs.

import { post, queryOf } from "./api.js";

export const page = { notice: null, busy: false, nodeIsUp: false };

/** What has been typed and not sent, by the id of what it is for. */
export const drafts = new Map();

export const redraw = () => dispatchEvent(new Event("redraw"));
export const refresh = () => dispatchEvent(new Event("refresh"));

export function route() {
  const [, view, query] = location.hash.match(/^#\/([^?]*)\??(.*)$/) ?? [];
  return { view: view || "tree", params: Object.fromEntries(new URLSearchParams(query)) };
}

export const href = (view, params = {}) => `#/${view}?${queryOf(params)}`.replace(/\?$/, "");
export const hrefWith = (changes) => href(route().view, { ...route().params, ...changes });

/** Change the address without adding to the browser's history, as while typing. */
export function setParams(changes) {
  history.replaceState(null, "", hrefWith(changes));
  redraw();
}

let noticeTimer;

export function notify(notice) {
  page.notice = notice;
  clearTimeout(noticeTimer);
  if (notice && !notice.failed && !page.busy) noticeTimer = setTimeout(() => notify(null), 5000);
  redraw();
}

/** Run an action and report how it went. Resolves to whether it worked. */
export async function act(name, body) {
  if (page.busy) return false;
  page.busy = true;
  notify({ text: "Waiting for the node…" });
  const notice = await post(name, body).catch((error) => ({ text: error.message, failed: true }));
  page.busy = false;
  notify(notice);
  return !notice.failed;
}
