"""Starting a proxy as a child process. It stops when its standard input closes, so it never outlives its parent."""

import json
import subprocess
import sys
from contextlib import suppress

from egressproxy.engine.config import Config
from egressproxy.errors import EgressError


class Child:
    def __init__(self, config: Config) -> None:
        # -P keeps the working directory, which an agent can write to, off the import path.
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "egressproxy.engine.child"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=() if config.listener_fd is None else (config.listener_fd,),
            start_new_session=True,
            bufsize=0,
        )
        assert self.process.stdin
        with suppress(BrokenPipeError):
            self.process.stdin.write(config.dumps())

    def wait_until_ready(self) -> None:
        assert self.process.stdout
        with self.process.stdout:
            line = self.process.stdout.readline()
        error = json.loads(line)["error"] if line else "The proxy stopped while it was starting."
        if error:
            self.stop()
            raise EgressError(error)

    def release(self) -> None:
        assert self.process.stdin
        self.process.stdin.close()

    def stop(self, patience: float = 10) -> None:
        self.release()
        try:
            self.process.wait(patience)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
