"""Says when the agent could rewrite the policy that is meant to bind it."""

import os
from collections.abc import Iterable
from pathlib import Path

from egressproxy.errors import EgressError

_FIX = "Sign it with `egressproxy policy sign` and pass --policy-key, or give it to another user, or use --isolate."


def policy_warnings(files: Iterable[Path], *, signed: bool) -> list[str]:
    """For this process's user, who is the one that an agent started from here runs as."""
    writable = [] if signed else [str(file) for file in files if _replaceable(file)]
    if not writable:
        return []
    return [f"The agent runs as a user who can write the policy ({', '.join(writable)}), and it is not signed. {_FIX}"]


def refuse_policy_in_workspace(files: Iterable[Path], workspace: Path, *, signed: bool) -> None:
    """Editing the workspace is the agent's job, so a policy there is no policy, unless edits to it fail to load."""
    for file in () if signed else files:
        if _inside(file, workspace):
            raise EgressError(
                f"The policy file {file} is inside the workspace {workspace}, where the agent can edit it. Start the "
                "agent in a project folder that does not hold the policy, or sign the policy and pass --policy-key."
            )


def refuse_key_in_workspace(key: Path, workspace: Path) -> None:
    """Whoever can replace the public key can sign the policy that the next start loads."""
    if _inside(key, workspace):
        raise EgressError(
            f"The policy's public key {key} is inside the workspace {workspace}, where the agent can replace it. "
            "Move it out, or use --isolate."
        )


def _inside(file: Path, workspace: Path) -> bool:
    """Also when only a link on the way to it is."""
    real = workspace.resolve()
    return any(path.resolve().is_relative_to(real) for path in (file, *Path(os.path.abspath(file)).parents))


def _replaceable(file: Path) -> bool:
    """An owner can change a read-only mode, and whoever can write a folder can swap what is in it."""
    for path in (file.absolute(), file.resolve()):
        if os.access(path, os.W_OK) or _owned(path):
            return True
        for folder in path.parents:
            if _owned(folder) or (os.access(folder, os.W_OK) and not folder.stat().st_mode & 0o1000):
                return True
    return False


def _owned(path: Path) -> bool:
    return path.exists() and path.stat().st_uid == os.geteuid() and not os.statvfs(path).f_flag & os.ST_RDONLY
