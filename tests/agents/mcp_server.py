"""A stdio MCP server with one function, `get`, that fetches a URL as its environment tells it to."""

import json
import sys
import urllib.request

GET = {
    "name": "get",
    "description": "Fetches a URL",
    "inputSchema": {"type": "object", "properties": {"url": {"type": "string"}}, "required": ["url"]},
}


def answer(method, params):
    if method == "initialize":
        about = {"name": "demo", "version": "1"}
        return {"protocolVersion": params["protocolVersion"], "capabilities": {"tools": {}}, "serverInfo": about}
    if method == "tools/list":
        return {"tools": [GET]}
    if method != "tools/call":
        return {}
    try:
        text = urllib.request.urlopen(params["arguments"]["url"], timeout=60).read().decode()
    except OSError as error:
        text = f"failed: {getattr(error, 'code', error)}"
    return {"content": [{"type": "text", "text": text}]}


if __name__ == "__main__":
    for line in sys.stdin:
        message = json.loads(line)
        if "id" in message:
            result = answer(message["method"], message.get("params"))
            print(json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": result}), flush=True)
