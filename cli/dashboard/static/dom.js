// Building the page. Strings only ever become text nodes and attribute values, never markup.

const HANDLERS = ["onclick", "oninput", "onkeydown", "onscroll", "onsubmit"];
const SVG_TAGS = new Set(["svg", "path"]);

/** h("td.number", {title: "..."}, child, [children]). The attributes are optional; false and null are skipped. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (value === false || value == null) continue;
    if (
      name === "key" ||
      (name === "value" && !["progress", "option"].includes(tag)) ||
      HANDLERS.includes(name)
    )
      element[name] = value;
    else if (name === "style") Object.entries(value).forEach((pair) => element.style.setProperty(...pair));
    else if (name === "class") classes.push(value);
    else element.setAttribute(name, value === true ? "" : value);
  }
  if (classes.length) element.setAttribute("class", classes.join(" "));
  element.append(
    ...children.flat(Infinity).filter((child) => child !== false && child != null && child !== ""),
  );
  if (tag === "select") element.value = attributes.value;
  return element;
}

/** Make `old` like `fresh` with few changes, so that focus, selection and scrolling survive each poll. */
export function patch(old, fresh) {
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) === value) continue;
    if (name === "style")
      old.style.cssText = value; // the content security policy refuses the attribute
    else old.setAttribute(name, value);
  }
  for (const name of HANDLERS) old[name] = fresh[name];
  if (old.matches("input, textarea, select") && old.value !== fresh.value) old.value = fresh.value;

  const have = byIdentity(old);
  const want = byIdentity(fresh);
  for (const [identity, child] of have) if (!want.has(identity)) child.remove();
  let place = old.firstChild;
  for (const [identity, child] of want) {
    const kept = have.get(identity);
    if (kept) patch(kept, child);
    if (kept && kept === place) place = place.nextSibling;
    else old.insertBefore(kept ?? child, place);
  }
}

function byIdentity(parent) {
  const seen = new Map();
  const children = new Map();
  for (const child of parent.childNodes) {
    const sort = `${child.nodeName} ${child.key ?? child.classList?.[0]}`;
    seen.set(sort, (seen.get(sort) ?? 0) + 1);
    children.set(`${seen.get(sort)} ${sort}`, child);
  }
  return children;
}
