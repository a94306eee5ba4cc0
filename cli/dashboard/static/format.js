// Figures as people read them.

const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const short = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const two = (number) => String(Math.floor(number)).padStart(2, "0");

export const number = (value) => whole.format(value);
export const compact = (value) => (value < 100_000 ? number(value) : short.format(value));
export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
export const percent = (share) => `${Math.round(share * 100)}%`;
export const rate = (value) => (value && value < 10 ? value.toFixed(1) : compact(value));
export const words = (name) => name.replaceAll("_", " ");
export const sum = (items, of) => items.reduce((total, item) => total + (of(item) ?? 0), 0);

export function duration(seconds) {
  if (seconds < 0.01) return `${(seconds * 1000).toFixed(seconds < 0.001 ? 2 : 1)} ms`;
  if (seconds < 1) return `${Math.floor(seconds * 1000)} ms`;
  if (seconds < 10) return `${seconds.toFixed(1)} s`;
  if (seconds < 60) return `${Math.floor(seconds)} s`;
  if (seconds < 3600) return `${Math.floor(seconds / 60)} min ${two(seconds % 60)} s`;
  if (seconds < 86_400) return `${Math.floor(seconds / 3600)} h ${two((seconds / 60) % 60)} min`;
  return `${Math.floor(seconds / 86_400)} d ${Math.floor((seconds / 3600) % 24)} h`;
}

export function ago(at) {
  const seconds = Date.now() / 1000 - at;
  return seconds < 2 ? "just now" : `${duration(seconds).replace(/\.\d/, "").split(" ", 2).join(" ")} ago`;
}

export function bytes(size) {
  if (size && size < 1e5) return `${Math.ceil(size / 1000)} kB`;
  return size < 1e9 ? `${(size / 1e6).toFixed(size < 1e8 ? 1 : 0)} MB` : `${(size / 1e9).toFixed(1)} GB`;
}

/** Local time, with the date unless it is today. */
export function clock(at) {
  const date = new Date(at * 1000);
  const time = [date.getHours(), date.getMinutes(), date.getSeconds()].map(two).join(":");
  if (date.toDateString() === new Date().toDateString()) return time;
  return `${date.toLocaleDateString("en", { month: "short", day: "numeric" })} ${time}`;
}

export function cost({ cost_usd, known_cost_usd: known }) {
  const digits = known >= 1 || !known ? 2 : 4;
  const text = `$${known.toLocaleString("en", { minimumFractionDigits: digits, maximumFractionDigits: digits })}`;
  if (cost_usd === null) return known ? `≥ ${text}` : "unknown";
  return known && known < 0.0001 ? "< $0.0001" : text;
}
