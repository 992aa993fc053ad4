"""Harmless test packages. One that runs code does nothing but create the marker file that its builder is given.

Each table maps a label to `builder(name, marker) -> Artifact`. A PyPI trigger other than the sdist fires at the next
start of the interpreter that it was installed into.
"""

import base64
import gzip
import hashlib
import io
import json
import re
import sys
import tarfile
import zipfile
from dataclasses import dataclass, field, replace

END_OF_TAR = bytes(1024)


@dataclass(frozen=True)
class Artifact:
    ecosystem: str
    name: str
    version: str
    filename: str
    data: bytes = field(repr=False)
    manifest: dict = field(default_factory=dict)
    """For npm, this version as the registry's metadata gives it, without `dist`."""

    def write(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / self.filename).write_bytes(self.data)
        return folder / self.filename


def _bytes(content):
    if isinstance(content, dict):
        content = json.dumps(content)
    return content.encode() if isinstance(content, str) else content


def tar_entry(name, content=b"", *, format=tarfile.PAX_FORMAT, **attributes):
    content = _bytes(content)
    info = tarfile.TarInfo(name)
    info.size, info.mode, info.mtime = len(content), 0o755, 499162500
    for key, value in attributes.items():
        setattr(info, key, value)
    return info.tobuf(format) + content + bytes(-len(content) % 512)


def gzipped(*parts):
    return gzip.compress(b"".join(parts), 1, mtime=0)


def tarball(files, root="package"):
    return gzipped(*(tar_entry(f"{root}/{path}", content) for path, content in files.items()), END_OF_TAR)


def zipped(files, method=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path, content in files.items():
            archive.writestr(zipfile.ZipInfo(path, (2020, 1, 1, 0, 0, 0)), _bytes(content), method)
    return buffer.getvalue()


def npm_package(name, version="1.0.0", manifest=None, files=None, *, root="package"):
    manifest = {"name": name, "version": version, **(manifest or {})}
    data = tarball({"package.json": manifest, "index.js": "module.exports = 1;\n", **(files or {})}, root)
    return Artifact("npm", name, version, f"{name.rpartition('/')[2]}-{version}.tgz", data, manifest)


def module_name(name):
    return re.sub(r"[-_.]+", "_", name).lower()


def core_metadata(name, version, requires=()):
    lines = ["Metadata-Version: 2.2", f"Name: {name}", f"Version: {version}"]
    return "\n".join([*lines, *(f"Requires-Dist: {item}" for item in requires), "", ""])


def wheel(name, version="1.0.0", files=None, requires=(), *, tag="py3-none-any"):
    stem = f"{module_name(name)}-{version}"
    files = {
        f"{module_name(name)}/__init__.py": "VALUE = 1\n",
        **{
            path.replace("{data}", f"{stem}.data").replace("{info}", f"{stem}.dist-info"): content
            for path, content in (files or {}).items()
        },
        f"{stem}.dist-info/METADATA": core_metadata(name, version, requires),
        f"{stem}.dist-info/WHEEL": f"Wheel-Version: 1.0\nGenerator: tests\nRoot-Is-Purelib: true\nTag: {tag}\n",
    }
    record = ""
    for path, content in files.items():
        digest = base64.urlsafe_b64encode(hashlib.sha256(_bytes(content)).digest()).rstrip(b"=").decode()
        record += f"{path},sha256={digest},{len(_bytes(content))}\n"
    files[f"{stem}.dist-info/RECORD"] = f"{record}{stem}.dist-info/RECORD,,\n"
    return Artifact("pypi", name, version, f"{stem}-{tag}.whl", zipped(files))


def sdist(name, version="1.0.0", marker=None):
    """It carries its own build backend, so building it needs no other package."""
    built = wheel(name, version)
    backend = f"""\
import pathlib
{python_touch(marker) if marker else ""}

def build_wheel(wheel_directory, config_settings=None, metadata_directory=None):
    pathlib.Path(wheel_directory, {built.filename!r}).write_bytes({built.data!r})
    return {built.filename!r}
"""
    files = {
        "PKG-INFO": core_metadata(name, version),
        "pyproject.toml": '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n',
        "backend.py": backend,
    }
    stem = f"{module_name(name)}-{version}"
    return Artifact("pypi", name, version, f"{stem}.tar.gz", tarball(files, stem))


def touch(marker):
    return f"touch '{marker}'"


def python_touch(marker):
    return f"import pathlib; pathlib.Path({str(marker)!r}).touch()"


def _scripted(name, marker, event="postinstall"):
    return {"name": name, "version": "1.0.0", "scripts": {event: touch(marker)}}


def _script(event):
    return lambda name, marker: npm_package(name, manifest=_scripted(name, marker, event))


def _gyp(marker):
    # gyp runs a `<!(...)` command while it reads the file.
    return {"targets": [{"target_name": "none", "type": "none", "variables": {"ran": f"<!({touch(marker)})"}}]}


def _from_tar(build):
    """A package with clean metadata, whose bytes `build(clean entry, scripted entry)` puts together."""

    def builder(name, marker):
        package = npm_package(name)
        entries = (tar_entry("package/package.json", item) for item in (package.manifest, _scripted(name, marker)))
        return replace(package, data=build(*entries))

    return builder


def _with_inner(name, marker, folder, manifest):
    return npm_package(name, manifest=manifest, files={f"{folder}/package.json": _scripted("inner", marker)})


_BUNDLE = {"dependencies": {"inner": "1.0.0"}, "bundleDependencies": ["inner"]}

NPM_TRIGGERS = {
    "preinstall": _script("preinstall"),
    "install": _script("install"),
    "postinstall": _script("postinstall"),
    "binding-gyp": lambda name, marker: npm_package(name, files={"binding.gyp": _gyp(marker)}),
    "hooks-folder": lambda name, marker: npm_package(name, files={".hooks/install": f"#!/bin/sh\n{touch(marker)}\n"}),
    "bundled": lambda name, marker: _with_inner(name, marker, "node_modules/inner", _BUNDLE),
    "bundled-by-metadata": lambda name, marker: replace(
        _with_inner(name, marker, "node_modules/inner", {}), manifest={"name": name, "version": "1.0.0", **_BUNDLE}
    ),
    "file-subpackage": lambda name, marker: _with_inner(name, marker, "sub", {"dependencies": {"inner": "file:./sub"}}),
    "metadata-only": lambda name, marker: replace(npm_package(name), manifest=_scripted(name, marker)),
    "tarball-only": _from_tar(lambda clean, scripted: gzipped(scripted, END_OF_TAR)),
    "other-root": lambda name, marker: npm_package(name, manifest=_scripted(name, marker), root="elsewhere"),
    "duplicate-manifest": _from_tar(lambda clean, scripted: gzipped(clean, scripted, END_OF_TAR)),
    "bom": lambda name, marker: npm_package(
        name, manifest=_scripted(name, marker), files={"package.json": "\ufeff" + json.dumps(_scripted(name, marker))}
    ),
}

AMBIGUOUS_NPM = {
    "second-gzip-member": _from_tar(lambda clean, scripted: gzipped(clean) + gzipped(scripted, END_OF_TAR)),
    "zero-block": _from_tar(lambda clean, scripted: gzipped(clean, bytes(512), scripted, END_OF_TAR)),
    "bad-header": _from_tar(lambda clean, scripted: gzipped(clean, b"x" * 512, scripted, END_OF_TAR)),
    "nested-gzip": _from_tar(lambda clean, scripted: gzipped(gzipped(scripted, END_OF_TAR))),
}

NPM_LOOKALIKES = {
    "prepare": _script("prepare"),
    "nested-binding-gyp": lambda name, marker: npm_package(name, files={"src/binding.gyp": _gyp(marker)}),
    "undeclared-node-modules": lambda name, marker: _with_inner(name, marker, "node_modules/inner", {}),
    "fixture-package": lambda name, marker: _with_inner(name, marker, "test/fixture", {}),
    "install-hint": lambda name, marker: npm_package(name, manifest={"hasInstallScript": True}),
}


def _wheel_with(path, before=""):
    return lambda name, marker: wheel(name, files={path: f"{before}{python_touch(marker)}\n"})


_SITE_PACKAGES = f"lib/python{sys.version_info.major}.{sys.version_info.minor}/site-packages"

PYPI_TRIGGERS = {
    "sdist": lambda name, marker: sdist(name, marker=marker),
    "pth": _wheel_with("run.pth"),
    "pth-purelib": _wheel_with("{data}/purelib/run.pth"),
    "pth-platlib": _wheel_with("{data}/platlib/run.pth"),
    "pth-data": _wheel_with(f"{{data}}/data/{_SITE_PACKAGES}/run.pth"),
    "pth-hidden": _wheel_with(".run.pth"),
    "pth-after-cr": _wheel_with("run.pth", before="# a comment\r"),
    "sitecustomize": _wheel_with("sitecustomize.py"),
    "sitecustomize-package": _wheel_with("sitecustomize/__init__.py"),
    "sitecustomize-through-pth": lambda name, marker: wheel(
        name, files={"extra.pth": "extra\n", "extra/sitecustomize.py": python_touch(marker)}
    ),
    "script-as-sitecustomize": lambda name, marker: wheel(
        name,
        files={
            "{info}/entry_points.txt": f"[console_scripts]\n../{_SITE_PACKAGES}/sitecustomize.py = starter:main\n",
            "starter.py": f"{python_touch(marker)}\nmain = None\n",
        },
    ),
    "start-file": lambda name, marker: wheel(
        name, files={"run.start": "starter:main\n", "starter.py": f"def main():\n    {python_touch(marker)}\n"}
    ),
}

PYPI_LOOKALIKES = {
    "nested-pth": _wheel_with("models/weights.pth"),
    "nested-sitecustomize": _wheel_with("instrumentation/auto/sitecustomize.py"),
    "path-only-pth": lambda name, marker: wheel(
        name, files={"extra.pth": "# import nothing\nextra\n", "extra/tool.py": python_touch(marker)}
    ),
}

_NODE, _PYTHON = ("npm", "pnpm", "yarn1", "yarn4", "bun"), ("pip", "uv", "poetry")

# The clients that run each trigger once they are set to run scripts at all. Where none is listed, running it needs
# a particular release of Python, pip or pnpm: the tested pnpm 11 does not run a package's own .hooks/install.
RUNS_WITH = {
    **dict.fromkeys(("preinstall", "install", "postinstall", "other-root"), _NODE),
    **dict.fromkeys(("bundled", "bundled-by-metadata", "metadata-only", "bom"), ("npm",)),
    **dict.fromkeys(("tarball-only", "duplicate-manifest"), ("pnpm", "yarn1")),
    "file-subpackage": ("yarn4",),
    **dict.fromkeys(PYPI_TRIGGERS, _PYTHON),
    "binding-gyp": ("npm12",),
    **dict.fromkeys(("hooks-folder", "pth-hidden", "script-as-sitecustomize", "start-file"), ()),
}
