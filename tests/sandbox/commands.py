"""Starting commands under `run --isolate`."""

import contextlib
import itertools
import subprocess

from tests.support.proxy import EGRESSPROXY

_calls = itertools.count()


def isolated(proxy, *argv, tool="Bash", **options):
    """The finished command, with its `call_id`."""
    call_id = f"isolated-{next(_calls)}"
    done = proxy.cli("run", "--isolate", "--tool", tool, "--call-id", call_id, "--", *argv, **options)
    done.call_id = call_id
    return done


def shell(proxy, script, **options):
    return isolated(proxy, "bash", "-c", script, **options)


class Shell:
    """A shell that stays up, so that many checks share one launch."""

    def __init__(self, process):
        self.process = process

    def __call__(self, script):
        """The script's exit code and its output, errors included."""
        self.process.stdin.write(f"( {script}\n) </dev/null 2>&1; printf '\\n\\1%s\\n' $?\n")
        self.process.stdin.flush()
        lines = []
        while not (line := self.process.stdout.readline()).startswith("\1"):
            assert line, f"the shell ended: {''.join(lines)}"
            lines.append(line)
        return int(line[1:]), "".join(lines).strip()

    def ok(self, script):
        code, output = self(script)
        assert code == 0, output
        return output

    def fails(self, script):
        code, output = self(script)
        assert code != 0, f"it succeeded: {script}\n{output}"
        return output


@contextlib.contextmanager
def live_shell(argv, **options):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(argv, text=True, errors="replace", **pipes, **options) as process:
        try:
            live = Shell(process)
            live.ok("true")
            yield live
        except BaseException:
            process.kill()
            raise


def isolated_shell(proxy, call_id="live", cwd=None, env=None):
    argv = [*EGRESSPROXY, "run", "--isolate", "--tool", "Bash", "--call-id", call_id, "--", "bash"]
    return live_shell(argv, cwd=cwd or proxy.work, env=proxy.env | (env or {}))


def stand_in_agent(proxy, script, name="claude"):
    """The command line of `agent --isolate` around a script that plays an agent."""
    program = proxy.folder / "bin" / name
    program.parent.mkdir(exist_ok=True)
    program.write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o755)
    return [*EGRESSPROXY, "agent", "--isolate", "--", str(program)]
