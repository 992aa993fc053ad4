"""What the package gate costs. Linux only. Exits 1 if a target is missed.

python -m benchmarks.package_gate [ROUNDS] [--only install|ci|wheel] [--mirror verdaccio|memory] [--round-trip MS...]

install  `npm install` of real packages with no lockfile over HTTPS, from Verdaccio or from a mirror that answers
         from memory at once
ci       `npm ci` of an ordinary project from Verdaccio
wheel    memory while a 1 GB wheel passes
"""

import argparse
import json
import os
import re
import resource
import shutil
import statistics
import sys
import tempfile
import time
import zipfile
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from pathlib import Path

from benchmarks.rig import real_registry
from benchmarks.rig.distance import at_a_distance
from egressproxy.calls.variables import child_environment
from egressproxy.packages.filenames import tarball_name
from tests.differential.repositories import NpmRepository
from tests.packages.clients import directly, project, said
from tests.packages.mirror import Mirror
from tests.packages.registries import PypiServer, Verdaccio, unpacked
from tests.packages.site import open_site
from tests.support.artifacts import wheel
from tests.support.dns_server import DnsServer
from tests.support.origin import ORIGIN_CA
from tests.support.proxy import Proxy
from tests.support.tools import tool

INSTALL_TARGET = 1.1
CI_TARGETS = {"cold": 1.5, "warm": 1.15}
MEMORY_TARGET = 1.5
_MIRROR_NAMES = ["npm.test", "127.0.0.1"]


def cpu_seconds(site):
    fields = Path(f"/proc/{site.proxy.process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def npm_cpu_seconds():
    """Of the children that have ended, which the proxy and the registries have not."""
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def mebibytes(site, field):
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{site.proxy.process.pid}/status").read_text())[1]) / 1024


def lockfile(registry):
    """With a URL for each tarball, so that npm asks for nothing else."""
    lock = json.loads((tool("ordinary-packages") / "package-lock.json").read_text())
    for path, package in lock["packages"].items():
        if name := path and package.get("name", path.rpartition("node_modules/")[2]):
            package["resolved"] = f"{registry}{name}/-/{tarball_name(name, package['version'])}"
    return json.dumps(lock)


def npm_ci(site, registry, folder, rounds):
    """npm's own cache is empty in every run; cold and warm are the gate's."""
    packages = [registry.publish(unpacked(path)) for path in (tool("ordinary-packages") / "npm").iterdir()]
    site.sign(next(package for package in packages if package.name == "better-sqlite3"))
    work = project("npm", folder, registry.url())
    work.environment["npm_config_ignore_scripts"] = "true"
    shutil.copy(tool("ordinary-packages") / "package.json", work.folder)

    def through_the_proxy(command, cwd, env):
        with site.proxy.client.call("Bash") as call:
            return directly(command, cwd, child_environment(env, call.env, call.call_id))

    seconds, cpu, npm_cpu = defaultdict(list), defaultdict(list), defaultdict(list)
    for _ in range(rounds):
        shutil.rmtree(site.state / "packages", ignore_errors=True)
        for name, run in (("direct", directly), ("cold", through_the_proxy), ("warm", through_the_proxy)):
            for stale in (work.home / ".npm", site.proxy.state.client_caches, work.folder / "node_modules"):
                shutil.rmtree(stale, ignore_errors=True)
            work.lockfile.write_text(lockfile(registry.url("127.0.0.1" if run is directly else "npm.test")))
            started, used, npm_used = time.perf_counter(), cpu_seconds(site), npm_cpu_seconds()
            done = work.install_locked(run)
            seconds[name].append(time.perf_counter() - started)
            cpu[name].append(cpu_seconds(site) - used)
            npm_cpu[name].append(npm_cpu_seconds() - npm_used)
            assert done.returncode == 0 and f"added {len(packages)} packages" in said(done), said(done)[-2000:]

    size = sum(len(package.data) for package in packages) / 1e6
    print(f"npm ci of {len(packages)} packages ({size:.0f} MB), median of {rounds} interleaved rounds")
    print(
        f"  direct  {statistics.median(seconds['direct']):5.2f} s  npm CPU {statistics.median(npm_cpu['direct']):.2f} s"
    )
    met = True
    for name, target in CI_TARGETS.items():
        ratio = statistics.median(ours / direct for ours, direct in zip(seconds[name], seconds["direct"], strict=True))
        print(
            f"  {name:6}  {statistics.median(seconds[name]):5.2f} s  {ratio:.2f}x (target {target}x)"
            f"  npm CPU {statistics.median(npm_cpu[name]):.2f} s, proxy CPU {statistics.median(cpu[name]):.2f} s"
        )
        met &= ratio <= target
    return met


def large_wheel(site, registry, folder):
    path = wheel("large").write(registry.folder / "files")
    with zipfile.ZipFile(path, "a") as archive, archive.open("large/weights.bin", "w", force_zip64=True) as weights:
        for _ in range(1000):
            weights.write(os.urandom(1_000_000))
    idle, started = mebibytes(site, "VmRSS"), time.perf_counter()
    url = f"https://files.public.test/packages/{path.name}"
    done = site.run(
        ["curl", "--fail", "--silent", "--output", os.devnull, "--write-out", "%{size_download}", url], folder, {}
    )
    assert done.stdout == str(path.stat().st_size), said(done)
    peak = mebibytes(site, "VmHWM")
    print(f"1 GB wheel, fetched, inspected and sent in {time.perf_counter() - started:.1f} s")
    print(f"  idle {idle:.0f} MiB, peak {peak:.0f} MiB  {peak / idle:.2f}x (target {MEMORY_TARGET}x)")
    return peak / idle <= MEMORY_TARGET


@dataclass
class Install:
    seconds: float
    """Of npm alone. What `egressproxy run` takes to start and end is `run_seconds`."""
    run_seconds: float
    npm_cpu: float
    proxy_cpu: float
    requests: int
    to_client: int


class NpmInstall:
    """One project, installed from one mirror either directly or by `egressproxy run`."""

    def __init__(self, site, url, folder):
        self._site, self.packages = site, 0
        self._lockfiles, self._calls = set(), 0
        # The policy's name for the mirror is known only to the proxy's resolver.
        self._direct = project("npm", folder / "direct", url.replace("npm.test", "127.0.0.1"))
        self._gated = project("npm", folder / "gated", url)
        self._direct.environment["npm_config_cafile"] = str(site.proxy.policy.parent / "origin-ca.pem")
        for work in (self._direct, self._gated):
            work.require(real_registry.DEPENDENCIES)
            work.environment |= {"npm_config_loglevel": "error", "TIMEFORMAT": "%R %U %S"}

    def empty_client_caches(self):
        for cache in (self._direct.home / ".npm", self._gated.home / ".npm", self._site.proxy.state.client_caches):
            shutil.rmtree(cache, ignore_errors=True)

    def measure(self, *, gated):
        work, proxy = self._gated if gated else self._direct, self._site.proxy
        work.start_over(work.registry)
        self._calls += 1
        command, call = ["bash", "-c", "time npm install"], f"install-{self._calls}"
        started, used = time.perf_counter(), cpu_seconds(self._site)
        if gated:
            done = proxy.run("Bash", *command, call_id=call, cwd=work.folder, env=work.environment)
        else:
            done = directly(command, work.folder, work.environment)
        elapsed, used = time.perf_counter() - started, cpu_seconds(self._site) - used
        records = proxy.records(call_id=call)
        assert done.returncode == 0 and all(record["verdict"] == "allow" for record in records), said(done)[-2000:]
        self.packages = int(re.search(r"added (\d+) packages", done.stdout)[1])
        locked = json.loads(work.lockfile.read_text())["packages"]
        self._lockfiles.add((self.packages, *((path, entry.get("version")) for path, entry in locked.items())))
        assert len(self._lockfiles) == 1, "the runs installed different versions"
        real, user, system = map(float, re.search(r"^([\d.]+) ([\d.]+) ([\d.]+)$", done.stderr, re.MULTILINE).groups())
        received = sum(record["bytes_in"] or 0 for record in records)
        return Install(real, elapsed - real, user + system, used, len(records), received)


@contextmanager
def from_memory(folder):
    with Mirror("npm.test", ORIGIN_CA.context_for(_MIRROR_NAMES)) as mirror:
        repository = NpmRepository(mirror, "/")
        repository.max_age = 0
        yield mirror.port, real_registry.fill(repository)


@contextmanager
def from_verdaccio(folder):
    registry = Verdaccio(folder / "verdaccio", tls=ORIGIN_CA.issue(_MIRROR_NAMES))
    filled = real_registry.fill(registry)
    with registry:
        yield registry.ready().port, filled


def npm_install(folder, rounds, mirror, round_trip):
    serving = {"memory": from_memory, "verdaccio": from_verdaccio}[mirror]
    with (
        serving(folder) as (own_port, (documents, size)),
        at_a_distance(own_port, round_trip / 1000) as port,
        running_site(folder, npm=(url := f"https://npm.test:{port}/")) as site,
    ):
        installs, runs = NpmInstall(site, url, folder), defaultdict(list)
        # The mirror renders and compresses each document when it is first asked for it.
        for gated in (False, True):
            installs.measure(gated=gated)
        for number in range(rounds):
            order = (True, False) if number % 2 else (False, True)
            shutil.rmtree(site.state / "packages", ignore_errors=True)
            installs.empty_client_caches()
            for cache in ("cold", "warm"):
                for gated in order:
                    runs[cache, "gate" if gated else "direct"].append(installs.measure(gated=gated))
            installs.empty_client_caches()
            runs["cold", "gate, its own cache warm"].append(installs.measure(gated=True))

    print(f"npm install of {installs.packages} packages with no lockfile, median of {rounds} interleaved rounds")
    print(f"  {documents} documents of {size / 1e6:.0f} MB, from {mirror} at a round trip of {round_trip:g} ms")
    print(f"  {'npm cache':32}elapsed  ratio  npm CPU  proxy CPU  requests  to client  `run` adds")
    met = True
    for (cache, way), measured in sorted(runs.items()):
        pairs = zip(measured, runs[cache, "direct"], strict=True)
        ratio = statistics.median(ours.seconds / direct.seconds for ours, direct in pairs)
        missed = f"  target {INSTALL_TARGET}x: missed" if ratio > INSTALL_TARGET else ""
        usual = Install(*map(statistics.median, zip(*map(astuple, measured), strict=True)))
        print(
            f"  {f'{cache}, {way}':32}{usual.seconds:5.2f} s  {ratio:4.2f}x  {usual.npm_cpu:5.2f} s"
            f"  {usual.proxy_cpu:7.2f} s  {usual.requests:8.0f}"
            f"  {usual.to_client / 1e6:6.1f} MB  {usual.run_seconds:8.2f} s{missed}"
        )
        met &= ratio <= INSTALL_TARGET
    return met


@contextmanager
def running_site(folder, **mirrors):
    proxy = Proxy(folder / "proxy", DnsServer())
    try:
        with open_site(proxy, **mirrors) as site:
            yield site
    finally:
        proxy.stop()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rounds", nargs="?", type=int, default=5)
    parser.add_argument("--only", choices=("install", "ci", "wheel"))
    parser.add_argument("--mirror", choices=("verdaccio", "memory"), default="verdaccio")
    parser.add_argument("--round-trip", type=float, nargs="+", default=[10, 0], metavar="MS", help="to npm's mirror")
    options, met = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if options.only in (None, "install"):
            for delay in options.round_trip:
                met.append(npm_install(folder / f"install-{delay}", options.rounds, options.mirror, delay))
        if options.only != "install":
            with (
                Verdaccio(folder / "npm") as npm,
                PypiServer(folder / "pypi") as pypi,
                running_site(folder, npm=npm.ready().url("npm.test"), pypi=pypi.ready().url("pypi.test")) as site,
            ):
                if options.only != "ci":
                    met.append(large_wheel(site, pypi, folder))
                if options.only != "wheel":
                    met.append(npm_ci(site, npm, folder / "work", options.rounds))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
