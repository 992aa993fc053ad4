export const number = (n) => n.toLocaleString("en");

export const plural = (n, noun) => `${number(n)} ${noun}${n === 1 ? "" : "s"}`;

export function span(seconds) {
  if (seconds < 60) return `${Math.max(1, Math.round(seconds))} s`;
  if (seconds < 3600) return `${Math.round(seconds / 60)} min`;
  if (seconds < 172800) return `${Math.round(seconds / 3600)} h`;
  return `${Math.round(seconds / 86400)} days`;
}

export function relative(time) {
  const seconds = (Date.now() - new Date(time)) / 1000;
  if (seconds < -5) return `in ${span(-seconds)}`;
  return seconds < 10 ? "just now" : `${span(seconds)} ago`;
}

export function millis(ms) {
  if (ms < 1000) return `${Math.round(ms)} ms`;
  return ms < 60000 ? `${(ms / 1000).toFixed(1)} s` : span(ms / 1000);
}

export function bytes(n) {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(n, 1)) / 3));
  return `${(n / 1000 ** power).toFixed(power ? 1 : 0)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

export const words = (name) => (name ?? "").replaceAll("_", " ");

export function destination({ host, port, kind }) {
  if (!host) return kind === "guard" ? "Pre-flight check" : "No destination";
  const name = host.includes(":") ? `[${host}]` : host;
  return !port || port === 80 || port === 443 ? name : `${name}:${port}`;
}

export const path = (url) => (url ?? "").replace(/^\w+:\/\/[^/]*/, "");
