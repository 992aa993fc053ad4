"""A stock mitmdump with our script, in the place of `egressproxy serve`."""

from tests.support.proxy import BIN
from tests.support.tools import ROOT

SCRIPT = ROOT / "addons" / "egress.py"


def mitmdump(*arguments, script=SCRIPT):
    return [BIN / "mitmdump", "--listen-host", "127.0.0.1", "-p", "0", "-s", script, *arguments]


def start_stock(proxy, *arguments, script=SCRIPT):
    return proxy.launch(mitmdump(*arguments, script=script), env={"PYTHONUNBUFFERED": "1"})
