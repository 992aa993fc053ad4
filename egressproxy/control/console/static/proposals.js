// What agents have asked for, and the temporary approvals in force.

import { get } from "./api.js";
import { h } from "./dom.js";
import { action, empty, facts, note, scopes, section, tool, when } from "./parts.js";
import { link } from "./route.js";

export async function proposals(_route, status) {
  const { proposals: waiting, approvals } = await get("proposals");
  if (!waiting.length && !approvals.length) {
    return empty("No proposal is waiting", "A refused agent can ask for access. Its request waits here for your decision.");
  }
  return h(
    ".page.narrow",
    { "data-scroll": "proposals" },
    status.read_only && note(status.read_only),
    section("Waiting for a decision", waiting.length ? waiting.map((one) => card(one, status)) : h("p.soft", "Nothing.")),
    approvals.length > 0 && section("Temporary approvals in force", approvals.map(approval)),
  );
}

function card(proposal, status) {
  const subject = () => ({ id: proposal.id });
  const approve =
    proposal.kind === "write"
      ? action("button.primary", "Allow this change", "approve", () => ({ ...subject(), scope: "time", for: "1h" }))
      : scopes("approve", subject, proposal.call_id);
  return h(
    "article.card.proposal",
    { "data-scope": proposal.id },
    h(".line", tool(proposal.tool), h("strong.grow", proposal.kind === "write" ? "asks to change a protected file" : "asks for access"), h("span.soft", when(proposal.time))),
    h("pre.command", `${proposal.method ?? ""} ${proposal.target}`.trim()),
    facts({
      [proposal.kind === "write" ? "Reason" : "The agent says"]: proposal.reason && h("q", proposal.reason),
      Call: proposal.call_id && h("a", { href: link("sessions", { call: proposal.call_id }) }, h("code", proposal.summary || proposal.call_id)),
      [proposal.kind === "write" ? "Change" : "Rule"]: h("code", proposal.preview),
    }),
    h(".actions", !status.read_only && approve, action("button.danger", "Reject", "reject", subject)),
  );
}

function approval({ id, what, whom, expires, by }) {
  return h(
    ".card.approval",
    { "data-scope": id },
    h(".line", h("code.grow", what), action("button.danger", "Withdraw", "withdraw", () => ({ id }))),
    h("p.soft", `For ${whom}. Approved by ${by}, ends `, when(expires), "."),
  );
}
