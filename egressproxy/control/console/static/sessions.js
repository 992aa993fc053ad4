// Sessions, their tool calls, and a waterfall of the chosen call's connections.

import { get } from "./api.js";
import { h } from "./dom.js";
import { bytes, destination, millis, path, plural } from "./format.js";
import { badge, evidence, recordFacts, row, section, split, tool, when } from "./parts.js";
import { filters, link } from "./route.js";

export async function sessions(route) {
  const { calls, more } = await get("calls", filters(route));
  const id = route.loose ? null : (route.call ?? calls[0]?.call_id ?? null);
  if (!route.call && !route.loose && id) route.pin({ call: id });
  const rows = [...Map.groupBy(calls, (call) => call.session)].map(([session, members]) => [
    h(
      "p.caption.line",
      session ? h("a.grow", { href: link("sessions", { session }), tabindex: -1 }, `Session ${session}`) : h("span.grow", "No session"),
      plural(members.length, "call"),
    ),
    members.map((call) => callRow(call, call.call_id === id)),
  ]);
  const rest = more && h("p.caption", "Older calls are left out. Filter by session or tool to see them.");
  const loose = row("loose", link("sessions", { loose: 1 }), !id, h("strong", "Outside any call"), h("span.soft", "The agent's own traffic, and clients with no credential"));
  const shown = await (id ? get("call", { id }) : get("loose", filters(route)));
  return split("Tool calls", [loose, rows, rest], detail(id, shown));
}

function callRow(call, selected) {
  return row(
    call.call_id,
    link("sessions", { call: call.call_id }),
    selected,
    h(".line", h("code.grow.strong", call.summary || call.call_id), call.blocked > 0 && badge("block", `${call.blocked} refused`)),
    h(".line.soft", tool(call.tool), h("span.grow", plural(call.connections, "connection")), when(call.opened)),
  );
}

function detail(id, { call, records, more }) {
  const sum = (field) => records.reduce((total, record) => total + (record[field] ?? 0), 0);
  const hosts = new Set(records.map((record) => record.host).filter(Boolean));
  return [
    h("header", h("h2", id ? `${call?.tool ?? records[0]?.tool ?? "Unknown"} call` : "Outside any call"), h("code.soft", id)),
    call?.summary && h(".card", h("pre.command", call.summary)),
    section(
      "Connections",
      records.length
        ? [
            h("p.soft", `${plural(records.length, "connection")} to ${plural(hosts.size, "host")} · ${bytes(sum("bytes_out"))} out · ${bytes(sum("bytes_in"))} in`),
            waterfall(records),
          ]
        : !more && h("p.note", "No connection went through the proxy."),
      more && h("p.note", id ? "Later records are left out. Export to get them all." : "Older records are left out. Narrow the filters, or export."),
    ),
  ];
}

function waterfall(records) {
  const starts = records.map((record) => Date.parse(record.time));
  const zero = Math.min(...starts);
  const length = Math.max(1, ...records.map((record, index) => starts[index] - zero + (record.duration_ms ?? 0)));
  return h(
    ".waterfall",
    h(".lane.axis", h("span", "Status"), h("span", "Request"), h(".line", h("span.grow", "0"), millis(length)), h("span")),
    records.map((record, index) => lane(record, (starts[index] - zero) / length, (record.duration_ms ?? 0) / length)),
  );
}

function lane(record, start, width) {
  const { package: artifact } = record;
  const refused = record.verdict !== "allow";
  const tone = !refused && record.error ? "unsettled" : record.verdict;
  return h(
    "details",
    { "data-keep": record.id },
    h(
      "summary.lane",
      { "data-key": record.id },
      refused ? badge(tone) : badge(tone, record.status ?? (record.interrupted ? "unfinished" : record.error ? "failed" : "done")),
      h(
        "span.target",
        h("code", h("span.soft", `${record.method ?? ""} `), h("strong", destination(record)), path(record.url)),
        h("span.soft", [!record.call_id && record.tool, artifact && `${artifact.name} ${artifact.version ?? ""}`, refused ? record.detail : record.address].filter(Boolean).join(" · ")),
      ),
      h("span.track", h("span.bar", { "--start": start, "--width": width, "data-tone": tone })),
      h("span.took.soft", record.duration_ms != null && millis(record.duration_ms)),
    ),
    h(
      ".inside",
      recordFacts(record),
      h("p.line.soft", h("span.grow", `Attribution: ${evidence(record)}`), refused && h("a", { href: link("blocked", { record: record.id }) }, "Review this refusal →")),
    ),
  );
}
