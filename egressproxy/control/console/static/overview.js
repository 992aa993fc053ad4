// Which tool went to which host.

import { get } from "./api.js";
import { h } from "./dom.js";
import { number } from "./format.js";
import { empty, when } from "./parts.js";
import { filters, link } from "./route.js";

const total = (cells, field) => cells.reduce((sum, cell) => sum + cell[field], 0);
const busiest = (cells, field) =>
  [...Map.groupBy(cells, (cell) => cell[field])].sort(([, a], [, b]) => total(b, "count") - total(a, "count"));

export async function overview(route) {
  const { cells, more, counted_since: since } = await get("overview", { ...filters(route), whole: route.whole });
  const partial = since && [
    "The trace is large, so this counts only what was recorded since ",
    when(since),
    ". ",
    h("a", { href: link("overview", { whole: 1 }), "data-key": "whole" }, "Count all of it"),
  ];
  if (!cells.length) return empty("No traffic to show", ...(partial || ["Send some through the proxy, or widen the filters."]));
  const hosts = busiest(cells, "host");
  const tools = busiest(cells, "tool").map(([name]) => name);
  const peak = Math.max(...cells.map((cell) => cell.count));
  const figures = { Connections: total(cells, "count"), Refused: total(cells, "blocked"), Hosts: hosts.length, Tools: tools.length };
  return h(
    ".page",
    { "data-scroll": "overview" },
    partial && h("p.note", partial),
    h(".figures", Object.entries(figures).map(([name, value]) => h(".card", h("strong", number(value)), h("span.soft", name)))),
    h(
      "table.matrix",
      h("thead", h("tr", h("th", { scope: "col" }, "Host"), tools.map((name) => h("th", { scope: "col" }, name ?? "no tool")))),
      h(
        "tbody",
        hosts.map(([host, own]) =>
          h("tr", h("th", { scope: "row" }, host), tools.map((name) => h("td", counts(own.find((cell) => cell.tool === name), peak)))),
        ),
      ),
    ),
    more && h("p.note", "Only the most recent hosts are shown. Filter to see the others."),
  );
}

function counts(cell, peak) {
  if (!cell) return null;
  const { host, tool } = cell;
  const part = (view, tone, count, label) =>
    count > 0 &&
    h(
      "a.heat",
      { href: link(view, { host, tool }), "data-tone": tone, "data-key": `${view} ${tool} ${host}`, "--heat": Math.log1p(count) / Math.log1p(peak) },
      `${number(count)} ${label}`,
    );
  return h(".line", part("sessions", "allow", cell.count - cell.blocked, "allowed"), part("blocked", "block", cell.blocked, "refused"));
}
