// The URL holds the view, the filters and the selection, so any screen can be bookmarked or sent to a colleague.

import { query } from "./api.js";

export const FILTERS = ["host", "tool", "session", "since"];

export const here = () => ({ view: "blocked", ...Object.fromEntries(new URLSearchParams(location.search)) });

export const filters = (route = here()) => Object.fromEntries(FILTERS.map((name) => [name, route[name]]));

/** A link to `view` that keeps the filters and drops the selection. */
export const link = (view, values = {}) => `/?${query({ view, ...filters(), ...values })}`;

export function go(url, { replace = false } = {}) {
  history[replace ? "replaceState" : "pushState"](null, "", url);
  refresh();
}

export const refresh = () => dispatchEvent(new Event("navigate"));
