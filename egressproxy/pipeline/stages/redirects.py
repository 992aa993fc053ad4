"""Links a request to the redirect that led to it. It grants nothing: the second request is judged on its own."""

import time
from urllib.parse import urljoin

from egressproxy.pipeline.exchange import Exchange
from egressproxy.pipeline.services import Services
from egressproxy.pipeline.stage import Stage
from egressproxy.policy.names import Target

_REMEMBERED, _SECONDS = 1024, 60


class Redirects(Stage):
    def __init__(self, services: Services) -> None:
        super().__init__(services)
        self._expected: dict[tuple[str, Target], tuple[float, str]] = {}

    def identify(self, ex: Exchange) -> None:
        if self._expected and (found := self._expected.pop((_caller(ex), ex.target), None)):
            until, record_id = found
            if until > time.monotonic():
                ex.fields["redirected_from"] = record_id

    def response(self, ex: Exchange) -> None:
        if ex.status in (301, 302, 303, 307, 308) and ex.response_headers:
            try:
                target = Target.from_url(urljoin(ex.url, ex.response_headers.get("location")[:8192]))
            except ValueError:
                return
            if len(self._expected) >= _REMEMBERED:
                del self._expected[next(iter(self._expected))]
            self._expected[_caller(ex), target] = time.monotonic() + _SECONDS, ex.id


def _caller(ex: Exchange) -> str:
    return ex.credential or ex.entrance.client.rpartition(":")[0]
