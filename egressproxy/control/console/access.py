"""Who may talk to the console.

1. Host is an address, `localhost` or a name that the operator gave, so a rebound DNS name gets nothing.
2. A request that another site's page started is refused.
3. All data needs the token, in a header. The page and its scripts hold no data.
"""

import hmac
from collections.abc import Collection

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from egressproxy.errors import EgressError
from egressproxy.policy.names import BadName, is_address, split_authority

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}


async def add_headers(_: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)


def doorman(token: str, names: Collection[str]) -> Middleware:
    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        authority = request.headers.get("Host", "")
        if not _is_ours(authority, names):
            return _error(421, "The console does not answer to this name. Use its address, or start it with --name.")
        own = (f"http://{authority}", f"https://{authority}")
        if request.headers.get("Origin", own[0]) not in own:
            return _error(403, "Another site's page cannot use the console.")
        offered = request.headers.get("Authorization", "").encode(errors="replace")
        if request.path.startswith("/api/") and not hmac.compare_digest(offered, f"Bearer {token}".encode()):
            return _error(401, "This needs the token that the console printed when it started.")
        try:
            return await handler(request)
        except EgressError as error:
            return _error(400, str(error))
        except OSError as error:
            return _error(500, str(error))

    return check


def _is_ours(authority: str, names: Collection[str]) -> bool:
    # The port is not compared, so that the console works through a forwarded one.
    try:
        host, _ = split_authority(authority)
    except BadName:
        return False
    return is_address(host) or host == "localhost" or host in names


def _error(status: int, message: str) -> web.Response:
    return web.json_response({"error": message}, status=status)
