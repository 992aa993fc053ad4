"""What a policy would say to a request in the trace, with the DNS answers that were recorded.

The verdict is made again. What another control found, in a body, a package or a budget, stands.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from egressproxy.agents.model import AGENT_TOOL, FETCH_TOOL
from egressproxy.exchange.site_checks import Checks, Request
from egressproxy.policy.addresses import LOCALHOST
from egressproxy.policy.model import Policy
from egressproxy.policy.names import PROPOSALS_HOST
from egressproxy.policy.rules import Rule
from egressproxy.policy.suggest import Attempt, lacked_a_rule
from egressproxy.refusal import Refusal, Violation
from egressproxy.verdict import Resolved, Verdict, judge


@dataclass(frozen=True)
class PastRequest:
    attempt: Attempt
    verdict: Verdict
    found: Refusal | None
    """What another control refused."""
    noted: bool
    """A check that is set to record, and not to block, objected to it."""
    for_mirror: bool

    @property
    def by_rules(self) -> Refusal | None:
        return self.verdict.by_rules

    @property
    def beyond_rules(self) -> Refusal | None:
        """What would refuse the request even with a rule for it."""
        return self.verdict.by_protocol or self.found or self.verdict.by_address

    @property
    def rule(self) -> Rule | None:
        return self.verdict.rule

    def outcome(self, policy: Policy) -> tuple[str, Refusal | None]:
        outcome, refusal = self.verdict.outcome(policy, self.found)
        return "would_block" if self.noted and not refusal else outcome, refusal


def rejudge(policy: Policy, record: Mapping[str, Any], checks: Checks | None = None) -> PastRequest | None:
    """None for a record that rules have no say in. With `checks`, a policy's own run again on what was recorded."""
    attempt = Attempt.of(record)
    if attempt is None or attempt.target.host == PROPOSALS_HOST:
        return None
    if record["kind"] == "dns" and attempt.target.host.rpartition(".")[2] == LOCALHOST:
        return None  # A sandbox answers these itself.
    dns = record.get("dns") or {}
    verdict = judge(policy, attempt, resolved=Resolved(dns.get("answers", ()), dns.get("cnames", ())))
    if record["kind"] == "dns" and attempt.tool == AGENT_TOOL and verdict.by_rules:
        # An agent's process may look up what a tool that runs in it may reach.
        for_tool = judge(policy, attempt._replace(tool=(record.get("notes") or {}).get("for_tool", FETCH_TOOL)))
        verdict = verdict if for_tool.by_rules else for_tool
    found = _found(policy, record, verdict)
    # The record's headers are redacted, so under the same policy its own word on the checks is the better one.
    if checks and record.get("policy_digest") != policy.digest and not attempt.host_only:
        is_a_checks = found is not None and found.violation is Violation.DENIED and not _is_an_addons(found)
        found = None if is_a_checks else found
        if not policy.enforces(verdict.by_rules):
            anew = checks.refusal(Request.of(attempt, record.get("call_id"), record.get("session")))
            if anew and "[redacted" in str(attempt):
                anew = replace(anew, detail=f"{anew.detail} (uncertain: the check saw this request redacted)")
            found = anew or found
    noted = found is not None and record["verdict"] == "would_block" and not found.relaxable
    target = attempt.target
    for_mirror = policy.packages.serves(target.host, target.port) and (verdict.is_install or attempt.host_only)
    return PastRequest(attempt, verdict, None if noted else found, noted, for_mirror)


def was_let_ask(record: Mapping[str, Any]) -> bool:
    """A sandbox's DNS question that no rule allows, answered only so that the request after it could be held."""
    return record.get("kind") == "dns" and record.get("rule") == "ask"


def _is_an_addons(refusal: Refusal) -> bool:
    return refusal.detail.startswith("the addon ")


def _found(policy: Policy, record: Mapping[str, Any], verdict: Verdict) -> Refusal | None:
    """The recorded refusal, unless it is of a kind that the verdict has just judged again.

    A stored record has only its words to tell some kinds apart. `tests/test_verdict.py` fails if they are reworded.
    """
    if not record.get("violation_type"):
        return None
    refusal = Refusal(Violation(record["violation_type"]), record.get("detail") or "", record.get("rule"))
    # Audit mode does not relax these either: a malformed request, and a sandbox's way to the machine's own ports.
    is_firm = refusal.violation is Violation.PROTOCOL_NOT_ALLOWED and not lacked_a_rule(record)
    is_firm = is_firm or ("outside the sandbox" in refusal.detail and not verdict.grants_address and policy.audit)
    if is_firm:
        return replace(refusal, firm=record["verdict"] == "block")
    match refusal.violation:
        case Violation.DENIED:
            # A script that was loaded beside ours has no line in any policy.
            site_code = (policy.addons or not refusal.rule) if _is_an_addons(refusal) else policy.checks
            stands = bool(site_code) and "matches the deny rule" not in refusal.detail
        case Violation.OFF_MIRROR:
            stands = verdict.mirror is not None and verdict.by_rules is None and record.get("package") is not None
        case Violation.DNS_DEVIATION | Violation.PRIVATE_ADDRESS:
            # These two also cover DNS over HTTPS and the proxy's own ports, which no baseline changes.
            stands = not ("DNS baseline" in refusal.detail or "does not grant" in refusal.detail)
        case _:
            stands = not lacked_a_rule(record)
    return refusal if stands else None
