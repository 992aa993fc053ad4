"""The variables that point a call's package managers at the mirrors, and at caches that only the gate fills."""

import contextlib
import hashlib
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from egressproxy.policy.model import Policy
from egressproxy.policy.names import join_authority
from egressproxy.policy.sections.mirrors import Mirror
from egressproxy.policy.sections.packages import Packages

# The gate sends nothing until it has the whole artifact, and pip would give up after 15 s.
TIMEOUT = 900
_KEEP_OLD_CACHES = 7 * 86400
# What lives in a remote attestations store cannot be watched, so caches are replaced on a clock.
_REMOTE_SIGNATURES_PERIOD = 86400


def variables(policy: Policy, cache_root: Path) -> dict[str, str]:
    packages = policy.packages
    found: dict[str, str] = {}
    first = {mirror.ecosystem: mirror for mirror in reversed(packages.mirrors)}
    if "npm" in first or "pypi" in first:
        caches = _caches(cache_root, _generation(policy))
        found |= _npm(first["npm"], caches) if "npm" in first else {}
        found |= _pypi(first["pypi"], caches) if "pypi" in first else {}
    if go := first.get("go"):
        # With no ",direct" after it, Go never falls back to a module's own host.
        found["GOPROXY"] = go.url.rstrip("/")
    if gems := first.get("rubygems"):
        found["BUNDLE_MIRROR__ALL"] = gems.url
    if conda := first.get("conda"):
        found["CONDA_CHANNEL_ALIAS"] = found["MAMBA_CHANNEL_ALIAS"] = conda.url.rstrip("/")
    # `run` starts its command from the environment in which its own proxy found the secret.
    for mirror in packages.mirrors:
        if mirror.credentials and mirror.credentials.env:
            found[mirror.credentials.env] = ""
    return found


def _npm(mirror: Mirror, caches: Path) -> dict[str, str]:
    shared = {"registry": mirror.url, "fetch_timeout": str(TIMEOUT * 1000)}
    # npm finds a tarball in its cache by digest alone, so one package could install on the verdict of another with
    # the same bytes and other metadata. With `prefer_online` it asks for each by its URL, and gets a 304 or a refusal.
    npm = shared | {"cache": str(caches / "npm"), "prefer_online": "true"}
    pnpm = shared | {"store_dir": str(caches / "pnpm" / "store"), "cache_dir": str(caches / "pnpm" / "cache")}
    return {
        # Either spelling may be inherited, and npm takes whichever comes last.
        **{f"npm_config_{name}": value for name, value in npm.items()},
        **{f"NPM_CONFIG_{name.upper()}": value for name, value in npm.items()},
        **{f"pnpm_config_{name}": value for name, value in pnpm.items()},
        # pnpm 10 reads npm's variables, and npm warns of one that it does not know. PNPM_HOME draws no warning,
        # but it also moves global programs, so it is only for a pnpm that arrives later.
        **(
            {"npm_config_store_dir": pnpm["store_dir"]} if shutil.which("pnpm") else {"PNPM_HOME": str(caches / "pnpm")}
        ),
        "COREPACK_NPM_REGISTRY": mirror.url.rstrip("/"),
        "YARN_NPM_REGISTRY_SERVER": mirror.url.rstrip("/"),
        "YARN_HTTP_TIMEOUT": str(TIMEOUT * 1000),
        "YARN_CACHE_FOLDER": str(caches / "yarn"),
        "YARN_GLOBAL_FOLDER": str(caches / "yarn-global"),
        **({"YARN_UNSAFE_HTTP_WHITELIST": mirror.root.host} if mirror.root.scheme == "http" else {}),
        "BUN_CONFIG_REGISTRY": mirror.url,
        "BUN_INSTALL_CACHE_DIR": str(caches / "bun"),
    }


def _pypi(mirror: Mirror, caches: Path) -> dict[str, str]:
    return {
        "PIP_INDEX_URL": mirror.url,
        # pip passes over an empty variable and reads its configuration file, but a space is an empty list.
        "PIP_EXTRA_INDEX_URL": " ",
        "PIP_FIND_LINKS": " ",
        "PIP_TIMEOUT": str(TIMEOUT),
        "PIP_DEFAULT_TIMEOUT": str(TIMEOUT),
        "PIP_CACHE_DIR": str(caches / "pip"),
        **({"PIP_TRUSTED_HOST": mirror.root.authority} if mirror.root.scheme == "http" else {}),
        # `uv add` would write these two into pyproject.toml, so the older pair names the mirror.
        "UV_DEFAULT_INDEX": "",
        "UV_INDEX": "",
        "UV_INDEX_URL": mirror.url.rstrip("/"),
        # uv takes a lockfile for outdated unless its index is configured. Each of these is the mirror.
        "UV_EXTRA_INDEX_URL": " ".join(url.rstrip("/") for url in (mirror.url, *_replaced_indexes(mirror))),
        "UV_FIND_LINKS": "",
        "UV_HTTP_TIMEOUT": str(TIMEOUT),
        "UV_CACHE_DIR": str(caches / "uv"),
        "POETRY_REQUESTS_TIMEOUT": str(TIMEOUT),
        "POETRY_CACHE_DIR": str(caches / "poetry"),
    }


def _replaced_indexes(mirror: Mirror) -> Iterator[str]:
    for place in mirror.replaces:
        if not place.host.wildcard:
            authority = join_authority(place.host.host, None if 443 in place.ports else min(place.ports))
            yield f"https://{authority}{'/simple' if place.prefix == '/' else place.prefix}"


def _generation(policy: Policy) -> str:
    """Changes with anything that could change a verdict, since a client's warm cache never meets the gate."""
    installers = sorted(tool.name for tool in policy.tools if tool.packages)
    parts = (policy.packages.digest, policy.audit, installers, _signatures(policy.packages))
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _signatures(packages: Packages) -> object:
    if isinstance(packages.attestations, str):
        return time.time() // _REMOTE_SIGNATURES_PERIOD
    stamps = []
    for folder, _, files in os.walk(packages.attestations) if packages.attestations else ():
        for name in files:
            with contextlib.suppress(OSError):
                status = os.stat(os.path.join(folder, name))
                stamps.append((folder, name, status.st_size, status.st_mtime_ns))
    return sorted(stamps)


def _caches(root: Path, generation: str) -> Path:
    """This generation's folder. Starting a new one clears away those that no call has used for a week."""
    current = root / generation
    if not current.is_dir() and root.is_dir():
        for old in root.iterdir():
            with contextlib.suppress(OSError):
                if time.time() - old.stat().st_mtime > _KEEP_OLD_CACHES:
                    shutil.rmtree(old)
    current.mkdir(mode=0o700, parents=True, exist_ok=True)
    os.utime(current)
    return current
