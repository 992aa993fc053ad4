"""The files that common programs would change, read from their arguments."""

import glob
import os
import re
from collections.abc import Iterator
from itertools import islice

from egressproxy.guard.shell.model import Run, Write, git_command, names, read_arguments
from egressproxy.guard.shell.programs import downloaded_files
from egressproxy.guard.shell.words import FOREIGN, known

_COPY_VALUED = names("-t -S --target-directory --suffix")
_COPIERS = {
    "cp": _COPY_VALUED,
    "mv": _COPY_VALUED,
    "ln": _COPY_VALUED,
    "install": _COPY_VALUED | names("-m -o -g --mode --owner --group"),
    "rsync": names("-e --exclude --include --filter --exclude-from --files-from"),
    "scp": names("-i -P -o -F"),
}
_PATCHED = re.compile(r"^\+\+\+ (?:b/)?([^\t\n]+)", re.MULTILINE)
_MOST_MATCHES = 200


def writes_of(run: Run) -> Iterator[Write]:
    name = run.name
    if name in _COPIERS:
        yield from _copies(run)
    elif name in ("rm", "unlink", "shred", "trash"):
        for path in _paths(run, read_arguments(run.args).operands):
            yield Write(path, remove=True, tree=True)
    elif name == "tee":
        given = read_arguments(run.args)
        for path in _paths(run, given.operands):
            yield Write(path, run.stdin, append=given.has("-a", "--append"))
    else:
        yield from (Write(path, FOREIGN) for path in downloaded_files(run))
        yield from (Write(path) for path in _paths(run, _edited(run)))
        yield from (Write(path, tree=True) for path in _paths(run, _unpacked(run)))


def _paths(run: Run, words: list[str]) -> Iterator[str]:
    for word in words:
        yield run.path(word)
        if known(run.path(word)) and any(mark in word for mark in "*?["):
            yield from map(run.path, islice(glob.iglob(word, root_dir=run.cwd), _MOST_MATCHES))


def _edited(run: Run) -> list[str]:
    name = run.name
    if name in ("sed", "gsed", "perl", "ruby"):
        scripts = ("-e", "-f", "-E", "--expression", "--file") if name == "perl" else ("-e", "-f", "--expression")
        given = read_arguments(run.args, scripts)
        return given.operands[0 if given.has(*scripts) else 1 :] if given.has("-i", "--in-place") else []
    if name == "yq":
        given = read_arguments(run.args)
        return given.operands[-1:] if given.has("-i", "--inplace") else []
    if name in ("awk", "gawk") and "inplace" in run.args:
        return list(run.args[-1:])
    if name == "dd":
        return [arg[3:] for arg in run.args if arg.startswith("of=")]
    if name == "sort":
        return read_arguments(run.args, names("-o --output -k -t")).values("-o", "--output")
    if name in ("touch", "truncate", "sponge", "ed", "ex", "chmod", "chown"):
        return read_arguments(run.args, names("-s -r -d -t") if name in ("touch", "truncate") else ()).operands
    if name == "patch" or (name == "git" and git_command(run)[1] == "apply"):
        operands = read_arguments(run.args, names("-p -i -d")).operands[:1] if name == "patch" else []
        return [*operands, *_PATCHED.findall(run.stdin)]
    return []


def _unpacked(run: Run) -> list[str]:
    if run.name == "tar" and run.args:
        args = (f"-{run.args[0].lstrip('-')}", *run.args[1:]) if not run.args[0].startswith("--") else run.args
        given = read_arguments(args, names("-C -f --directory --file"))
        return (given.values("-C", "--directory") or ["."]) if given.has("-x", "--extract") else []
    if run.name == "unzip":
        return read_arguments(run.args, ("-d",)).values("-d")
    if run.name == "git":
        _, command, args_ = git_command(run)
        if command == "clone":
            return read_arguments(args_, names("-b --branch --depth -c -o --filter")).operands[1:2]
    return []


def _copies(run: Run) -> Iterator[Write]:
    given = read_arguments(run.args, _COPIERS[run.name])
    folders = given.values("-t", "--target-directory")
    sources, target = (given.operands, folders[0]) if folders else (given.operands[:-1], "".join(given.operands[-1:]))
    if run.name == "ln" and not sources:
        sources, target = [target], "."
    into = bool(folders) or len(sources) > 1 or target.endswith("/") or _is_folder(run.path(target))
    for origin in _paths(run, sources):
        contents = given.has("-T") or (run.name == "rsync" and origin.endswith("/"))
        name = os.path.basename(origin.rstrip("/")) if into and not contents else ""
        path = os.path.join(run.path(target), name) if name else run.path(target)
        if run.name == "ln" and given.has("-s", "--symbolic"):
            origin = os.path.join(os.path.dirname(path), origin.removeprefix(run.cwd + "/"))
        yield Write(path, tree=True, origin=origin)
        if run.name == "mv":
            yield Write(origin, remove=True, tree=True)


def _is_folder(path: str) -> bool:
    return known(path) and os.path.isdir(path)
