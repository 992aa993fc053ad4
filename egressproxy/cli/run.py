import os
import shlex
import sys
from pathlib import Path

import click

from egressproxy.cli.options import Settings, common_options, policy_key_option, require_operator
from egressproxy.cli.review import print_refusals
from egressproxy.text import timestamp


@click.command("run", context_settings={"allow_interspersed_args": False})
@click.option("--tool", required=True, metavar="T", help="The policy entry that applies.")
@click.option("--call-id", metavar="ID", help="The id that its records carry [default: a new one].")
@click.option("--session", metavar="S", help="The session that the call belongs to.")
@click.option("--isolate", is_flag=True, help="Make the proxy the command's only way out (Linux).")
@policy_key_option
@click.argument("argv", nargs=-1, required=True, metavar="-- COMMAND...")
@common_options
def command(
    settings: Settings,
    tool: str,
    call_id: str | None,
    session: str | None,
    isolate: bool,
    policy_key: Path | None,
    argv: tuple[str, ...],
) -> None:
    """Run one command as one tool call, and pass on its exit code.

    With no proxy running, it starts a private one that writes to the same trace.
    """
    from egressproxy.calls.variables import child_environment
    from egressproxy.trace.reader import Filter
    from egressproxy.workflows.command import run_command
    from egressproxy.workflows.daemon import attach

    require_operator("open a call")
    if isolate:
        from egressproxy.workflows import isolate as sandbox

        sandbox.require()
    state, started = settings.state, timestamp()
    with (
        attach(state, settings.named_policy, policy_key) as client,
        client.call(tool, call_id, session, summary=shlex.join(argv)) as call,
    ):
        if stale := client.status()["policy_error"]:
            click.echo(
                f"egressproxy: the last good policy applies, since the one on disk is invalid: {stale}", err=True
            )
        env = child_environment(os.environ, call.env, call.call_id)
        if isolate:
            names = {"tool": tool, "call_id": call.call_id, "proxy_url": call.proxy_url}
            policy = sandbox.policy_in_force(client)
            code = sandbox.run_call(
                state, policy, argv, env, session=session, control_socket=client.socket_path, **names
            )
        else:
            code = run_command(argv, env)
    print_refusals(state, Filter(blocked=True, call_id=call.call_id, since=started))
    sys.exit(code)
