"""A stock mitmdump with our script, in the place of `egressproxy serve`."""

from tests.support.proxy import BIN
from tests.support.tools import ROOT

SCRIPT = ROOT / "addons" / "egress.py"


def mitmdump(*arguments, script=SCRIPT, program="mitmdump"):
    return [BIN / program, "-p", "0", "-s", script, *map(str, arguments)]


def start_stock(proxy, *arguments, env=None, **options):
    return proxy.launch(mitmdump(*arguments, **options), env={"PYTHONUNBUFFERED": "1"} | (env or {}))
