"""`upstream_proxy:` the company proxy that connections leave through."""

import base64
import os
import re
from dataclasses import dataclass, field
from urllib.parse import unquote

from egressproxy.policy.names import HostPattern, Target
from egressproxy.policy.source import Node


@dataclass(frozen=True)
class UpstreamProxy:
    host: str
    port: int
    exceptions: tuple[HostPattern, ...] = ()
    login: str | None = field(default=None, repr=False)
    login_variable: str | None = None

    def carries(self, host: str) -> bool:
        return not any(pattern.matches(host) for pattern in self.exceptions)

    def authorization(self) -> str | None:
        login = os.environ.get(self.login_variable) if self.login_variable else self.login
        return f"Basic {base64.b64encode(login.encode()).decode()}" if login else None


def parse(node: Node | None) -> UpstreamProxy | None:
    if node is None:
        return None
    options = node.mapping("url", "except", "credentials_env") if node.is_mapping else {"url": node}
    fix = "write url: http://proxy.example:3128"
    if "url" not in options:
        raise node.error("upstream_proxy has no url", fix)
    match = re.fullmatch(r"http://(?:(.*)@)?([^/@]+)/?", options["url"].text(), re.IGNORECASE)
    if not match:
        raise options["url"].error("the upstream proxy is not an http:// URL with a host and port", fix)
    target = options["url"].convert(lambda _: Target.from_url(f"http://{match[2]}"), fix)
    listed = options["except"].sequence() if "except" in options else ()
    return UpstreamProxy(
        target.host,
        target.port,
        tuple(entry.convert(HostPattern.parse, 'write a host or "*.corp.example"') for entry in listed),
        unquote(match[1]) if match[1] else None,
        options["credentials_env"].text() if "credentials_env" in options else None,
    )
