"""Enforcement that also shows each finished flow to a stock mitmproxy's own addons."""

from mitmproxy import http

from egressproxy.addons.enforcement import Enforcement
from egressproxy.mitm import flows, takeover
from egressproxy.pipeline.core import Pipeline


class Observed(Enforcement):
    def __init__(self, pipeline: Pipeline) -> None:
        super().__init__(pipeline)
        self._trace = pipeline.services.trace

    def response(self, flow: http.HTTPFlow) -> None:
        super().response(flow)
        self._show(flow)

    def error(self, flow: http.HTTPFlow) -> None:
        super().error(flow)
        self._show(flow)

    def _show(self, flow: http.HTTPFlow) -> None:
        ex, redactor, request = flows.exchange_of(flow), self._trace.redactor, flow.request.data
        request.scheme, request.authority = ex.target.scheme.encode(), b""
        request.host, request.port = redactor.text(ex.target.host), ex.target.port
        request.path = redactor.url(ex.target.path).encode("latin-1", "replace")
        for message in (flow.request, flow.response):
            if message:
                message.data.headers = flows.as_fields(redactor.headers(flows.headers_from(message)))
                message.data.content = None
        flow.comment = f"tool {ex.tool}, call {ex.identity.call_id or 'none'}, record {ex.id}"
        flow.marked = ":no_entry:" if ex.refusal else ""
        if flow.response or flow.error:
            takeover.show(flow)
