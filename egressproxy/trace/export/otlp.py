"""OTLP traces in the JSON encoding: a trace for each call, with a child span for each of its records.

Each line is a whole ExportTraceServiceRequest, which is both the OTLP file format and the body a collector takes.
Ids are derived from the call and the record, so exporting twice gives the same spans.
"""

import hashlib
from collections.abc import Iterator
from itertools import chain, starmap
from typing import Any

from egressproxy.trace.export.fields import (
    Json,
    dumps,
    header,
    microseconds,
    present,
    product_version,
    split_address,
    strict_dumps,
)
from egressproxy.trace.export.selection import Selection

# The collector's file receiver cuts a line at 1 MiB by default.
BATCH_BYTES = 512 * 1024

_INTERNAL, _CLIENT = 1, 3
_STATUS_ERROR = 2
_METHODS = {"CONNECT", "DELETE", "GET", "HEAD", "OPTIONS", "PATCH", "POST", "PUT", "TRACE"}
_OWN_FIELDS = (
    *("kind", "verdict", "violation_type", "detail", "rule", "policy_digest", "attribution", "isolated"),
    *("after_close", "dns", "package", "rerouted_to", "redirected_from", "bytes_out", "bytes_in"),
)


def render(selection: Selection) -> Iterator[str]:
    batch: list[str] = []
    size = 0
    for span in chain(starmap(_record_span, selection.records_and_calls()), map(_call_span, selection.calls())):
        text = strict_dumps(span)
        if batch and size + len(text) > BATCH_BYTES:
            yield _request(batch)
            batch, size = [], 0
        batch.append(text)
        size += len(text)
    if batch:
        yield _request(batch)


def _request(spans: list[str]) -> str:
    version = product_version()
    resource = dumps({"attributes": _attributes({"service.name": "egressproxy", "service.version": version})})
    scope = dumps({"name": "egressproxy", "version": version})
    scoped = f'{{"scope":{scope},"spans":[{",".join(spans)}]}}'
    return f'{{"resourceSpans":[{{"resource":{resource},"scopeSpans":[{scoped}]}}]}}\n'


def _ids(name: str) -> tuple[str, str]:
    digest = hashlib.sha256(name.encode("utf-8", "backslashreplace")).hexdigest()
    return digest[:32], digest[32:48]


def _call_span(call: Json) -> Json:
    trace_id, span_id = _ids("call " + call["key"])
    start = microseconds(call["opened"])
    end = microseconds(call["closed"] or call["last"] or call["opened"])
    return {
        "traceId": trace_id,
        "spanId": span_id,
        "name": f"execute_tool {call['tool']}",
        "kind": _INTERNAL,
        "startTimeUnixNano": str(start * 1000),
        "endTimeUnixNano": str(max(start, end) * 1000),
        "attributes": _attributes(
            {
                "gen_ai.operation.name": "execute_tool",
                "gen_ai.tool.name": call["tool"],
                "gen_ai.tool.call.id": call["call_id"],
                "session.id": call["session"],
                "egressproxy.command": call["summary"],
            }
        ),
    }


def _record_span(record: Json, call: Json | None) -> Json:
    trace_id, span_id = _ids(f"record {record['id']}")
    parent = None
    if call:
        trace_id, parent = _ids("call " + call["key"])
    start = microseconds(record["time"]) * 1000
    given, status = record["method"], record["status"]
    method = given if given in _METHODS or not given else "_OTHER"
    error_type = _error_type(record)
    attributes = {
        "http.request.method": method,
        "http.request.method_original": given if given != method else None,
        "url.full": record["url"],
        "server.address": record["host"],
        "server.port": record["port"],
        "network.peer.address": split_address(record["address"])[0],
        "client.address": split_address(record["client"])[0],
        "user_agent.original": header(record["headers"], "user-agent"),
        "http.response.status_code": status,
        "error.type": error_type,
        "gen_ai.tool.name": record["tool"],
        "gen_ai.tool.call.id": record["call_id"],
        "session.id": record["session"],
        "egressproxy.record_id": record["id"],
    } | {"egressproxy." + name: record[name] for name in _OWN_FIELDS}
    reason = record["error"] or record["detail"]
    return present(
        traceId=trace_id,
        spanId=span_id,
        parentSpanId=parent,
        name=(given if given in _METHODS else "HTTP") if record["kind"] == "http" else record["kind"],
        kind=_CLIENT if record["kind"] in ("http", "tunnel", "dns") else _INTERNAL,
        startTimeUnixNano=str(start),
        endTimeUnixNano=str(start + round((record["duration_ms"] or 0) * 1e6)),
        attributes=_attributes(attributes),
        status=error_type and present(code=_STATUS_ERROR, message=reason),
    )


def _error_type(record: Json) -> str | None:
    if record["verdict"] == "block":
        return record["violation_type"] or "blocked"
    if (record["status"] or 0) >= 400:
        return str(record["status"])
    return "_OTHER" if record["error"] else None


def _attributes(values: Json) -> list[Json]:
    return [{"key": key, "value": _value(value)} for key, value in values.items() if value is not None]


def _value(value: Any) -> Json:
    if isinstance(value, str):
        return {"stringValue": value}
    if isinstance(value, bool):
        return {"boolValue": value}
    if isinstance(value, int):
        return {"intValue": str(value)}
    return {"stringValue": dumps(value)}
