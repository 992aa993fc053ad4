"""Refuses DNS over HTTPS, by the request, or failing that by the response."""

from egressproxy.pipeline.exchange import Exchange
from egressproxy.pipeline.stage import Stage
from egressproxy.policy.doh import is_dns_message, is_dns_query, refusal_for


class NoDnsOverHttps(Stage):
    def screen(self, ex: Exchange) -> None:
        media_types = f"{ex.headers.get('content-type')} {ex.headers.get('accept')}"
        if is_dns_message(media_types) or is_dns_query(ex.target.path):
            ex.refuse(refusal_for(ex.target.host))

    def response(self, ex: Exchange) -> None:
        if ex.response_headers and is_dns_message(ex.response_headers.get("content-type")):
            ex.refuse(refusal_for(ex.target.host))
