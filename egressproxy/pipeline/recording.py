"""An Exchange as the fields of its two events."""

import time
from dataclasses import replace

from egressproxy.pipeline.exchange import Exchange
from egressproxy.policy.names import without_login
from egressproxy.trace.record import Record


def verdict_fields(ex: Exchange) -> Record:
    if ex.refusal and any("@" in written for _, written in ex.names):
        _hide_logins(ex)
    who, target = ex.identity, ex.target
    fields = {
        "id": ex.id,
        "time": ex.time,
        "kind": "tunnel" if ex.is_tunnel else "http",
        "session": who.session,
        "call_id": who.call_id,
        "tool": who.tool,
        "attribution": who.attribution,
        "candidates": list(who.candidates) or None,
        "isolated": who.isolated or None,
        "after_close": who.after_close or None,
        "client": ex.entrance.client,
        "method": ex.method,
        "url": target.url,
        "host": target.host,
        "port": target.port,
        "http_version": ex.http_version,
        "websocket": ex.websocket or None,
        "verdict": "allow",
        "rule": ex.granted_by or ex.decision.where,
        "policy_digest": ex.policy.digest,
    }
    return fields | _judgement(ex) | _taken(ex)


def outcome_fields(ex: Exchange) -> Record:
    fields: Record = {
        "status": ex.status,
        "bytes_out": ex.bytes_out,
        "bytes_in": ex.bytes_in,
        "duration_ms": round((time.monotonic() - ex.started) * 1000, 2),
        "response_headers": ex.response_headers.pairs if ex.response_headers else None,
    }
    judgement = _judgement(ex)
    if judgement and ex.record and judgement["verdict"] != ex.record["verdict"]:
        fields |= judgement
    return fields | _taken(ex)


def _hide_logins(ex: Exchange) -> None:
    """A host with a login in it is always refused, and would be recorded as it was written."""
    if "@" in (written := ex.names[0][1]):
        ex.target = replace(ex.target, host=without_login(written)[:255])
    if pairs := ex.fields.get("headers"):
        ex.fields["headers"] = [(key, without_login(text) if key.lower() == "host" else text) for key, text in pairs]


def _judgement(ex: Exchange) -> Record:
    refusal = ex.refusal or ex.would_block
    if refusal is None:
        return {}
    return {
        "verdict": "block" if ex.refusal else "would_block",
        "violation_type": refusal.violation.value,
        "detail": refusal.detail,
        "rule": refusal.rule,
    }


def _taken(ex: Exchange) -> Record:
    fields = ex.fields.copy()
    ex.fields.clear()
    return fields
