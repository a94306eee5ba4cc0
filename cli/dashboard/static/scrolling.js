// Where each list was scrolled to, so that going back finds it there, and keeping the selection in view.

const MAX_PLACES = 200;
const positions = new Map();
let revealed = null;

const isAtEnd = (list) => list.scrollHeight - list.scrollTop - list.clientHeight < 40;

/** Call it before a drawing, and what it returns afterwards. */
export function keepScrolling(root) {
  const followed = [...root.querySelectorAll("[data-follows]")].filter(isAtEnd);
  for (const list of root.querySelectorAll("[data-place]")) {
    positions.delete(list.dataset.place);
    positions.set(list.dataset.place, followed.includes(list) ? Infinity : list.scrollTop);
  }
  if (positions.size > MAX_PLACES) positions.delete(positions.keys().next().value);
  return () => {
    for (const list of root.querySelectorAll("[data-place]")) {
      const top = positions.get(list.dataset.place) ?? ("follows" in list.dataset ? Infinity : 0);
      if (top !== list.scrollTop) list.scrollTop = Math.min(top, list.scrollHeight);
    }
    reveal(root.querySelector("[data-place] [aria-current]"), root.querySelector(".panel"));
  };
}

/** Once for each selection. On a narrow screen the panel covers the lower half. */
function reveal(selected, panel) {
  const now =
    selected && `${selected.key} ${Boolean(panel)} ${selected.closest("[data-place]").dataset.place}`;
  if (now === revealed) return;
  revealed = now;
  if (!selected) return;
  const { top, bottom } = selected.getBoundingClientRect();
  const list = selected.closest("[data-place]").getBoundingClientRect();
  const isCovered = panel && getComputedStyle(panel).position === "fixed";
  const end = Math.min(list.bottom, isCovered ? panel.getBoundingClientRect().top : innerHeight);
  if (top < Math.max(list.top + 30, 0) || bottom > end)
    selected.scrollIntoView({ block: isCovered ? "start" : "center" });
}
