"""egressproxy's controls in a stock mitmproxy: `mitmdump -s addons/egress.py --listen-host 127.0.0.1`.

See README.md in this folder.
"""

import os

try:
    from egressproxy.engine.stock import EGRESS
except Exception as error:
    # mitmweb would log this and go on as an open proxy.
    os.write(2, f"egressproxy cannot be loaded, so mitmproxy stops: {error!r}\n".encode())
    os._exit(2)

addons = [EGRESS]
