import os
import shlex
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from egressproxy.cli.options import Settings, common_options, label_option, policy_key_option, require_operator
from egressproxy.text import timestamp
from egressproxy.workflows.daemon import attach

if TYPE_CHECKING:
    from egressproxy.trace.reader import Filter

_NEEDED_LATER = (
    *("egressproxy.calls.variables", "egressproxy.workflows.command"),
    *("egressproxy.cli.review", "egressproxy.workflows.refused_install.attempt"),
)


@click.command("run", context_settings={"allow_interspersed_args": False})
@click.option("--tool", required=True, metavar="T", help="The policy entry that applies.")
@click.option("--call-id", metavar="ID", help="The id that its records carry [default: a new one].")
@click.option("--session", metavar="S", help="The session that the call belongs to.")
@click.option("--isolate", is_flag=True, help="Make the proxy the command's only way out (Linux).")
@label_option
@policy_key_option
@click.argument("argv", nargs=-1, required=True, metavar="-- COMMAND...")
@common_options
def command(
    settings: Settings,
    tool: str,
    call_id: str | None,
    session: str | None,
    isolate: bool,
    labels: dict[str, str],
    policy_key: Path | None,
    argv: tuple[str, ...],
) -> None:
    """Run one command as one tool call, and pass on its exit code.

    With no proxy running, it starts a private one that writes to the same trace. If an install is refused, it lists
    all that the install needs, and on a terminal offers to approve that and run the command again.
    """
    require_operator("open a call")
    while True:
        if isolate:
            from egressproxy.workflows import isolate as sandbox

            sandbox.require()
        state, started = settings.state, timestamp()
        with (
            attach(state, settings.named_policy, policy_key, settings.shared, needs=_NEEDED_LATER) as client,
            client.call(tool, call_id, session, summary=shlex.join(argv), cwd=_cwd(), labels=labels or None) as call,
        ):
            from egressproxy.calls.variables import child_environment
            from egressproxy.workflows.command import run_command

            status = client.status()
            if stale := status["policy_error"]:
                click.echo(
                    f"egressproxy: the last good policy applies, since the one on disk is invalid: {stale}", err=True
                )
            env = child_environment(os.environ, call.env, call.call_id)
            code = sandbox.run_call(client, state, argv, env, call) if isolate else run_command(argv, env)
        if settings.shared:
            from egressproxy.cli.outcome import print_outcome

            print_outcome(client, call.session or "", started, call.call_id)
            sys.exit(code)
        from egressproxy.trace.reader import Filter

        records = partial(Filter, call_id=call.call_id, session=call.session, since=started)
        if "npm_config_script_shell" in call.env:
            from egressproxy.cli.log.packages import print_skipped

            print_skipped(state, records())
        if not _settled(settings, status, records(blocked=True), failed=code != 0):
            sys.exit(code)


def _cwd() -> str | None:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None


def _settled(settings: Settings, status: dict[str, Any], refusals: "Filter", *, failed: bool) -> bool:
    """Reports what was refused, and says whether the operator has approved it and asked for another try."""
    from egressproxy.cli.review import print_refusals
    from egressproxy.workflows.refused_install.attempt import hindered

    if attempt := hindered(settings.state, refusals, failed=failed):
        from egressproxy.cli.packages.refused_install import end_run

        return end_run(settings, status, attempt, refusals)
    print_refusals(settings.state, refusals)
    return False
