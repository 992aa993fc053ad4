"""What the hook and the shell wrapper cost, as whole processes: `python -m benchmarks.hook`. It sends no traffic.

Each round is one shell call of a stand-in agent under a real launch: the hook before it, the command with and without
the agent's wrapper, and the hook after it. The pre-flight checks and the trace are on. Agents take turns, so that
noise falls on all alike. `benchmarks.isolation` times the wrapper under `--isolate`.
"""

import argparse
import os
import resource
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

from egressproxy.agents.scripts import hook_command
from tests.agents.stand_in import StandIn
from tests.support.dns_server import DnsServer
from tests.support.proxy import BIN, Proxy

HOOK_MS, WRAPPER_MS = 20, 50
WARM_UP = 5
AGENTS = ("claude", "codex", "gemini")
POLICY = "tools: {agent: {allow: [model.test]}, Bash: {allow: [a.test]}}"
COMMAND = "echo $EGRESSPROXY_CALL"
ROWS = {
    "python": ("An interpreter that does nothing", None),
    "before": ("Hook before a call", HOOK_MS),
    "after": ("Hook after a call", HOOK_MS),
    "installed": ("Hook before a call, from `hooks install`", HOOK_MS),
    "script": ("Hook before a call, as `egressproxy-hook`", HOOK_MS),
    "plain": ("A plain shell call", None),
    "added": ("Added by the wrapper", WRAPPER_MS),
}


def cpu_seconds(daemon):
    """Of our finished children and of the daemon. Unlike elapsed time it holds on a busy machine."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    threads = Path(f"/proc/{daemon}/task").glob("*/schedstat")
    return children.ru_utime + children.ru_stime + sum(int(file.read_text().split()[0]) for file in threads) / 1e9


def one_round(one, number):
    times, cpu = {}, {}

    def timed(name, argv, given="", env=one.env):
        used, started = cpu_seconds(one.proxy.process.pid), time.perf_counter()
        # No timeout: with one, waiting polls, and rounds each time up.
        done = subprocess.run(
            argv, env=env, cwd=one.project, input=given, stdout=subprocess.PIPE, text=True, check=True
        )
        times[name] = (time.perf_counter() - started) * 1000
        cpu[name] = (cpu_seconds(one.proxy.process.pid) - used) * 1000
        return done.stdout.strip()

    def payload(event, call_id):
        tool = "run_shell_command" if one.agent == "gemini" else "Bash"
        return one.payload(event, tool_name=tool, tool_input={"command": COMMAND}, tool_use_id=call_id)

    hook, call_id = one.hook_argv, f"call-{number}"
    before, after = ("BeforeTool", "AfterTool") if one.agent == "gemini" else ("PreToolUse", "PostToolUse")
    timed("python", [sys.executable, "-I", "-S", "-c", ""])
    timed("before", hook, payload(before, call_id))
    argv, more = one.shell_start(call_id, COMMAND)
    timed("plain", ["/bin/bash", "-c", argv[-1]], env=one.proxy.env)
    seen = timed("wrapped", argv, env=one.env | more)
    assert seen.startswith("local-") if one.agent == "gemini" else seen == call_id, seen
    timed("after", hook, payload(after, call_id))
    others = {"installed": shlex.split(hook_command(one.agent)), "script": [BIN / "egressproxy-hook", one.agent]}
    for name, argv in others.items():
        timed(name, argv, payload(before, f"{call_id}-{name}"))
        one.after(f"{call_id}-{name}", command=COMMAND)
    for clock in (times, cpu):
        clock["added"] = clock["wrapped"] - clock["plain"]
    return {name: (times[name], cpu[name]) for name in times}


def measure(rounds):
    samples = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        proxy = Proxy(Path(folder), DnsServer())
        proxy.write_policy(POLICY)
        stack.callback(proxy.start().stop)
        launches = [StandIn(proxy, Path(tempfile.mkdtemp(dir=folder)), agent, {}) for agent in AGENTS]
        for one in launches:
            stack.callback(one.close)
        for number in range(WARM_UP + rounds):
            for one in launches:
                for name, ms in one_round(one, number).items():
                    samples[name, one.agent].append(ms)
    return {key: times[WARM_UP:] for key, times in samples.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=60)
    samples = measure(max(2, parser.parse_args().rounds))
    print(f"Median / 95th percentile / median CPU, in ms. Load {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores.")
    print(f"{'':42}{''.join(f'{agent:>22}' for agent in AGENTS)}   target")
    missed = False
    for name, (title, target) in ROWS.items():
        print(f"{title:42}", end="")
        for agent in AGENTS:
            elapsed, cpu = zip(*samples[name, agent], strict=True)
            figures = statistics.median(elapsed), statistics.quantiles(elapsed, n=20)[-1], statistics.median(cpu)
            print(" / ".join(f"{figure:.1f}" for figure in figures).rjust(22), end="")
            missed |= bool(target and figures[0] > target)
        print(f"   {target or ''}")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
