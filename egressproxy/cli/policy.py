from pathlib import Path

import click

from egressproxy.cli.options import Settings, common_options, require_operator

_KEY = click.Path(dir_okay=False, path_type=Path)


@click.group("policy")
@common_options
def command(settings: Settings) -> None:
    """Sign the policy, or check its signature."""


@command.command()
@click.option("--key", required=True, type=_KEY, metavar="KEY", help="The operator's private key.")
@common_options
def sign(settings: Settings, key: Path) -> None:
    """Sign the policy and every file that it refers to, for `serve --policy-key`."""
    from egressproxy import signing
    from egressproxy.policy import signature

    require_operator("sign the policy")
    policy = settings.load_policy()
    serial = signature.sign(policy.path, policy.sources.digests, signing.load_private(key))
    click.echo(f"Wrote {signature.signature_path(policy.path)}, serial {serial}. It covers:")
    for name, digest in policy.sources.digests.items():
        click.echo(f"  {digest[:12]}  {name}")


@command.command()
@click.option("--key", required=True, type=_KEY, envvar="EGRESSPROXY_POLICY_KEY", metavar="PUB", help="The public key.")
@common_options
def verify(settings: Settings, key: Path) -> None:
    """Exit 1 unless this key signed the policy as it is now."""
    from egressproxy import signing
    from egressproxy.policy import signature
    from egressproxy.text import printable

    policy, public = settings.load_policy(), signing.load_public(key)
    try:
        serial = signature.verify(policy.path, policy.sources.digests, public)
    except signing.BadSignature as error:
        click.echo(printable(str(error)))
        raise SystemExit(1) from None
    click.echo(f"{policy.path} is signed by key {signing.key_id(public)}, serial {serial}.")
