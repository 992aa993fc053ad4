"""A session that talks to a running proxy through the real hook. It only announces calls, and runs none."""

import itertools
import json
import subprocess
import sys

_numbers = itertools.count()


class Session:
    def __init__(self, proxy, folder=None):
        self.proxy, self.name = proxy, f"session-{next(_numbers)}"
        self.folder = folder or proxy.folder / self.name
        self.folder.mkdir(parents=True, exist_ok=True)

    def _send(self, **fields):
        payload = json.dumps({"session_id": self.name, "cwd": str(self.folder)} | fields)
        command = [sys.executable, "-m", "egressproxy_hook", "claude"]
        return subprocess.run(command, env=self.proxy.env, input=payload, capture_output=True, text=True)

    def start(self):
        """What the model is told."""
        done = self._send(hook_event_name="SessionStart")
        assert done.returncode == 0, done.stderr
        return done.stdout

    def call(self, tool, call_id=None, **arguments):
        """The refusal, or an empty string."""
        self.call_id = call_id or f"call-{next(_numbers)}"
        done = self._send(hook_event_name="PreToolUse", tool_name=tool, tool_input=arguments, tool_use_id=self.call_id)
        assert done.returncode in (0, 2), done.stderr
        return done.stderr if done.returncode else ""

    def shell(self, command):
        return self.call("Bash", command=command)

    def write(self, path, content):
        return self.call("Write", file_path=str(path), content=content)

    def records(self):
        """The guard's records of the last call."""
        return [record for record in self.proxy.records(call_id=self.call_id) if record["kind"] == "guard"]
