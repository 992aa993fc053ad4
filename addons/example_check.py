"""A site's own check. Copy it beside the policy, and name it there: `checks: [example_check.py]`.

`check` sees each request that the rules allow. It returns None to let it go on, or the reason for refusing it.
An exception refuses the request too.
"""

from egressproxy.pipeline.stages.site import Request

PRODUCTION = ".prod.example"


def check(request: Request) -> str | None:
    changes_production = request.host.endswith(PRODUCTION) and request.method not in ("GET", "HEAD")
    if changes_production and not request.headers.get("X-Change-Ticket"):
        return "a change to production needs a ticket from the user, in the X-Change-Ticket header"
    return None
