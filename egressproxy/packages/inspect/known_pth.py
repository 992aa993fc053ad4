"""The `.pth` files of ordinary wheels that run code at start-up and are known to be harmless.

A file is known by the SHA-256 of its import lines, without trailing space and joined by newlines, so that a release
built on Windows matches too. Each digest was taken from the published wheels named beside it.
After a change here, raise FINDINGS_VERSION.
"""

import hashlib
import re
import sys

_BY_PROJECT = {
    "coloredlogs": {
        "d178a47df3da9c7dfd8bd71862a30b591022884024145a6dffde7264895355fe",  # 10.0
        "534871dd2d306233b9bc058935129c7121fc40177c03ff96748246fd20ff92a5",  # 14.0 to 15.0.1
    },
    "coverage": {
        "c3b8d29a0e339d512307ed96990c65f1a8d157b35f698902fb9172e5ebab42ca",  # 7.13.0
        "2cbb286eeaf39b2cd7d68cb09c1bc3cfb0cc8d27da949004d0c22698f127f270",  # 7.13.1 to 7.18.0
    },
    "pytest-cov": {
        "b8e1b828090bfec4b25656d04cd0948d3e70221ea8281ac0e12569eef48ae2a6",  # 2.5.1 to 6.3.0
    },
    "pywin32": {
        "83598b2ecf9f534da73cc7edbc552f44beaf9440e0b9331cf4770f0a91a78239",  # 306 to 311
    },
    "setuptools": {
        "9c275d0a3df30f356788727b0748aacd5bdd11367b10c654609299750fec53bf",  # 49.3.0 to 49.6.0
        "2f70c2fa9227e9db9348215d9c7b246d2786aac7516f86d71a5952c7c225aa16",  # 50.0.0 to 84.2.1
        "792f1e64bdbc639bc9e69672208025d82d37f615b5a6bbff981b444ec1f214a5",  # 50.3.2 to 59.6.0
    },
}

# setuptools wrote the same line into every wheel with an old-style namespace package, so these hold for any project.
_NAMESPACE_LINES = {
    "06236e8b512d8446c929509ba2f749f5844f4257ab016fe095eb21c482551d6b",  # as in pastedeploy 2.1.1
    "cd8164dbf502d3b6d9d54a37479ca198bcedbf43bfdbf78b22fba3abec299509",  # as in google-cloud-core 0.22.1
    "3227bdd9fb6112619af8337b7fa29da5474734c2300640e21c90d69cb0b91430",  # as in google-cloud-core 0.22.1
    "59430d264746d323fd650642f0a2eb02ed7a8b31a5149f0d956cfd14b47c7513",  # as in google-cloud-storage 2.9.0
    "031bb4489a7807b331292c3002711d810acf7ed6a5e6b0f97983c283dbe92384",  # as in jaraco-functools 1.11
    "0d8b55be871f739d59192dcffbbcc031b7adbb31c142afc1744793300634af2a",  # as in matplotlib 3.7.5
    "4096a3c9aa93e4855d5175e803d3b3ae8eecc65f915253b5cb17680d017920b3",  # as in zope-app-publication 5.1
}
_NAMESPACE = re.compile(r"\*\(((?:'\w+',? ?){1,8})\)", re.ASCII)

# What the known lines, the `.pth` of every virtualenv, and the `sitecustomize` of Debian and Ubuntu import.
# Whoever supplies one of these runs at start-up.
STARTUP_MODULES = {
    "_distutils_hack": "setuptools",
    "pywin32_bootstrap": "pywin32",
    "_virtualenv": None,
    "apport_python_hook": None,
}


def is_known(project: str, import_lines: list[str]) -> bool:
    return _digest("\n".join(line.rstrip() for line in import_lines)) in _BY_PROJECT.get(project, ())


def namespace_of(line: str) -> tuple[str, ...] | None:
    """The package that a line of a `*-nspkg.pth` declares, or None if the line does anything else."""
    match = _NAMESPACE.search(line)
    if not match or "\0" in line:
        return None
    parts = tuple(re.findall(r"\w+", match[1]))
    if parts[0] in sys.stdlib_module_names or parts[0] in STARTUP_MODULES:
        return None
    return parts if _digest(_without_names(line, parts)) in _NAMESPACE_LINES else None


def _without_names(line: str, parts: tuple[str, ...]) -> str:
    line = line.rstrip().replace(repr(parts), "\0")
    for role, name in ("name", ".".join(parts)), ("parent", ".".join(parts[:-1])), ("child", parts[-1]):
        line = line.replace(repr(name), f"\0{role}")
    return line


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
