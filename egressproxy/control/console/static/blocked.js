// From "something was blocked" to the command that did it and the narrowest rule, on one screen.

import { get } from "./api.js";
import { h } from "./dom.js";
import { destination, number, path, plural, words } from "./format.js";
import { badge, copyable, empty, evidence, note, recordFacts, row, scopes, section, split, tool, when } from "./parts.js";
import { filters, link } from "./route.js";

const sameGroup = (a, b) => ["tool", "host", "violation_type", "verdict"].every((key) => a[key] === b[key]);

export async function blocked(route, status) {
  const { groups, more } = await get("blocked", filters(route));
  if (!groups.length && !route.record) {
    const filtered = Object.values(filters(route)).some(Boolean);
    return empty(filtered ? "Nothing blocked matches these filters" : "Nothing has been blocked", "Refusals appear here as they happen.");
  }
  // Pinned in the URL, so that a newer refusal never changes what the buttons would approve.
  const id = route.record ?? groups[0].record.id;
  if (!route.record) route.pin({ record: id });
  const review = await get("review", { record: id });
  const chosen = groups.find((group) => sameGroup(group.record, review.record));
  const total = groups.reduce((sum, group) => sum + group.count, 0);
  return split(
    "Blocked connections",
    [
      h("p.caption", `${plural(total, "refusal")} in ${more ? "the newest " : ""}${plural(groups.length, "group")}`),
      groups.map((group) => groupRow(group, group === chosen)),
    ],
    detail(review, chosen, status),
  );
}

function groupRow({ record, count, last }, selected) {
  const { package: artifact } = record;
  const what = artifact ? `${artifact.name} ${artifact.version ?? ""}` : `${record.method ?? ""} ${path(record.url)}`;
  return row(
    JSON.stringify([record.tool, record.host, record.violation_type, record.verdict]),
    link("blocked", { record: record.id }),
    selected,
    h(".line", h("strong.grow", destination(record)), count > 1 && h("span.count", `×${number(count)}`), badge(record.verdict, words(record.violation_type))),
    h(".line.soft", tool(record.tool), h("code.grow", what.trim() || record.detail), when(last)),
  );
}

function detail({ record, call, suggestions, advice, admitted, requests }, group, status) {
  return [
    h("header", h("h2", destination(record)), badge(record.verdict), admitted && badge("allow", "allowed now")),
    h("p.lead", record.detail),
    group?.count > 1 && h("p.soft", `${plural(group.count, "time")}, first `, when(group.first), ", last ", when(group.last)),
    section("Caused by", cause(record, call)),
    section(
      suggestions.length ? "Narrowest rule" : "What to do",
      suggestions.length ? picker(record, suggestions, status) : admitted ? note(admitted, "p.note.good") : note(advice),
    ),
    section("Request", recordFacts(record)),
    requests.length > 1 && section("Lately in this group", h(".card", requests.map(sibling))),
  ];
}

const sibling = ({ id, method, url, count }) =>
  h("a.line", { href: link("blocked", { record: id }), "data-key": id }, h("code.grow", `${method} ${url}`), h("span.count", `×${count}`));

function cause(record, call) {
  return h(
    ".card",
    call?.summary && h("pre.command", call.summary),
    h(
      ".line.soft.wrap",
      tool(record.tool),
      h("span.grow", evidence(record)),
      record.call_id &&
        h("a", { href: link("sessions", { call: record.call_id }), "data-key": "call" }, "All its connections →"),
    ),
  );
}

function picker(record, suggestions, status) {
  const form = h(
    "fieldset.rules",
    { "aria-label": "Rule" },
    suggestions.map((suggestion, index) =>
      h(
        ".choice",
        h(
          "label",
          h("input", { type: "radio", name: "rule", value: index, checked: !index, "data-key": `rule:${index}`, "data-keep": `${record.id}:${suggestion.yaml}` }),
          h("span", h("span.label", suggestion.label), h("code", suggestion.yaml)),
        ),
        copyable(suggestion.command, `copy:${index}`),
      ),
    ),
  );
  const subject = () => ({ record: record.id, rule: suggestions[form.querySelector(":checked").value].rule });
  return [form, status.read_only ? note(status.read_only) : h(".actions", scopes("allow", subject, record.call_id))];
}
