"""What the package gate costs: `npm ci` of an ordinary project, and memory while a 1 GB wheel passes. Linux only.

python -m benchmarks.package_gate [ROUNDS]
"""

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
from pathlib import Path

from egressproxy.calls.variables import child_environment
from egressproxy.packages.filenames import tarball_name
from tests.packages.clients import directly, project, said
from tests.packages.registries import PypiServer, Verdaccio, unpacked
from tests.packages.site import open_site
from tests.support.artifacts import wheel
from tests.support.dns_server import DnsServer
from tests.support.proxy import Proxy
from tests.support.tools import tool

TARGETS = {"cold": 1.5, "warm": 1.15}
MEMORY_TARGET = 1.5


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
    for name, target in TARGETS.items():
        ratio = statistics.median(ours / direct for ours, direct in zip(seconds[name], seconds["direct"], strict=True))
        print(
            f"  {name:6}  {statistics.median(seconds[name]):5.2f} s  {ratio:.2f}x (target {target}x)"
            f"  npm CPU {statistics.median(npm_cpu[name]):.2f} s, proxy CPU {statistics.median(cpu[name]):.2f} s"
        )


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


def main(rounds):
    dns = DnsServer()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        proxy = Proxy(folder / "proxy", dns)
        with Verdaccio(folder / "npm") as npm, PypiServer(folder / "pypi") as pypi:
            try:
                with open_site(proxy, npm=npm.ready().url("npm.test"), pypi=pypi.ready().url("pypi.test")) as site:
                    large_wheel(site, pypi, folder)
                    npm_ci(site, npm, folder / "work", rounds)
            finally:
                proxy.stop()


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 5)
