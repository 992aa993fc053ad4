"""`--isolate`: from a policy and an open call to a command in its sandbox."""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import platformdirs

from egressproxy.policy.model import Policy
from egressproxy.policy.sections.isolate import expand
from egressproxy.sandbox import handover, host, launcher, project
from egressproxy.sandbox.handover import Claim
from egressproxy.sandbox.layout import Request
from egressproxy.state import State, default_policy
from egressproxy.text import printable


def require() -> None:
    """Refuse early where isolation is plainly impossible. What only an attempt can show is refused at the launch."""
    host.find_tools()


def run_call(
    state: State,
    policy: Policy,
    argv: Sequence[str],
    env: Mapping[str, str],
    *,
    tool: str,
    call_id: str,
    session: str | None,
    proxy_url: str,
    control_socket: Path | None = None,
) -> int:
    """Run one command in namespaces of its own and return its exit code."""
    request = _request(state, policy, argv, env)
    return _launch(state, argv, request, Claim(tool, session, call_id), proxy_url, control_socket)


def run_agent(
    state: State,
    policy: Policy,
    argv: Sequence[str],
    env: Mapping[str, str],
    *,
    agent: str,
    session: str,
    proxy_url: str,
    expose: Sequence[Path] = (),
    overlay: Mapping[Path, Path] | None = None,
    control_socket: Path | None = None,
) -> int:
    """Run an agent, whose tools enter namespaces of their own through $EGRESSPROXY_ENTER.

    The agent alone sees the paths in `expose`, and sees each value of `overlay` in the place of its key.
    """
    request = replace(_request(state, policy, argv, env), agent=agent, expose=expose, overlay=overlay or {})
    return _launch(state, argv, request, Claim("agent", session), proxy_url, control_socket)


def _launch(
    state: State, argv: Sequence[str], request: Request, claim: Claim, proxy_url: str, control_socket: Path | None
) -> int:
    capture = handover.socket_path(control_socket or state.control_socket)
    launch = launcher.Launch(argv, request, claim, proxy_url, capture, state.folder("sandboxes"))
    return launcher.run(launch, lambda warning: print(f"egressproxy: {printable(warning)}", file=sys.stderr))


def _request(state: State, policy: Policy, argv: Sequence[str], env: Mapping[str, str]) -> Request:
    cwd, home = Path.cwd(), Path.home().absolute()

    def paths(entries: Sequence[str]) -> list[Path]:
        return expand(entries, project=project.find_project(cwd, home.resolve()) or cwd, home=home, env=os.environ)

    return Request(
        command=argv[0],
        env=env,
        cwd=cwd,
        home=home,
        secret=[*_keys(policy), platformdirs.user_state_path("egressproxy"), state.root],
        trusted=list(_trusted(policy)),
        client_files=state.public,
        client_caches=state.client_caches,
        read=paths(policy.isolate.read),
        write=paths(policy.isolate.write),
        hide=paths(policy.isolate.hide),
        sockets=paths(policy.isolate.sockets),
    )


def _trusted(policy: Policy) -> Iterator[Path]:
    """Every file that decides what the proxy allows."""
    yield from (policy.path, *policy.sources.paths.values(), default_policy())


def _keys(policy: Policy) -> Iterator[Path]:
    """Every secret that the policy keeps outside the state folder."""
    if policy.tls.ca_key:
        yield policy.tls.ca_key
