"""Decides whether a write lands on a setting that carries authority, by whatever name it gets there.

Links count in both directions: a link that points at ~/.bashrc, and the dotfiles copy that ~/.bashrc points at. Names
are compared without case, since the usual file system on macOS ignores it.
"""

import fnmatch
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property

from egressproxy.guard.disk import read_text
from egressproxy.guard.formats import Unreadable, settings
from egressproxy.guard.model import Scene, Site, within
from egressproxy.guard.places import GIT, GIT_KEYS, HOOKS, PLACES, Place, anchored

_OWN = Place("", "egressproxy's own files")
_LISTED = Place("", "paths that the policy protects")
_HOOKS = Place("hooks/", HOOKS)
_GIT_CONFIG = Place("config", GIT, "git", GIT_KEYS)
_IN_PROJECT = {place.path.lower().rstrip("/"): place for place in PLACES if place.scope == "project"}
_PROJECT_FILE = re.compile(f"/({'|'.join(re.escape(p) for p, place in _IN_PROJECT.items() if not place.folder)})$")
_PROJECT_FOLDER = re.compile(f"/({'|'.join(re.escape(p) for p, place in _IN_PROJECT.items() if place.folder)})(/|$)")
_SUBMODULE = re.compile(r"/\.git/(modules|worktrees)/.*/(hooks/[^/]+|config(\.worktree)?)$")
_NAMES_A_SOURCE = re.compile(r"index|find-links|insecure|source|\\[uUx]")


def located(site: Site) -> Iterator[tuple[str, Place]]:
    """The fixed places, and the hooks folders that git's settings name."""
    for path, place in anchored(site):
        yield path, place
        if place.format == "git" and "hookspath" in (text := read_text(path) or "").lower():
            folder = settings(text, place).get("core.hookspath", "").replace("~", site.home, 1)
            folder = os.path.normpath(os.path.join(site.workspace or "", folder))
            if os.path.isabs(folder) and folder not in ("/dev/null", "/", site.home, site.workspace):
                yield folder, _HOOKS


class Protected:
    """Made for one call, since links can change between calls."""

    def __init__(self, scene: Scene) -> None:
        self._scene = scene
        self._folders: dict[str, tuple[str, dict[str, bool] | None]] = {"/": ("/", None)}

    def place_of(self, path: str) -> tuple[str, Place] | None:
        """The protected path that a write to `path` would change."""
        spellings = dict.fromkeys((os.path.realpath(path), os.path.normpath(path)))
        for spelling in spellings:
            if any(within(spelling, own) for own in self._scene.own_files):
                return spelling, _OWN
        if _globbed(os.path.realpath(path), self._scene.writable, self._scene.site):
            return None
        for spelling in spellings:
            if place := self._named(spelling):
                return spelling, place
        return self._hard_link(path)

    def below(self, folder: str) -> Iterator[tuple[str, Place]]:
        """The protected paths under a folder, existing or not."""
        real = os.path.realpath(folder)
        for path, place in [*self._index.values(), *((own, _OWN) for own in self._scene.own_files)]:
            if within(path, real) and not _globbed(path, self._scene.writable, self._scene.site):
                yield path, place

    def _named(self, path: str) -> Place | None:
        if _globbed(path, self._scene.protect, self._scene.site):
            return _LISTED
        name = parent = path.lower()
        while len(parent) > 1:
            if (found := self._index.get(parent)) and (parent == name or found[1].folder):
                return found[1]
            parent = parent.rpartition("/")[0]
        if match := _PROJECT_FILE.search(name) or _PROJECT_FOLDER.search(name):
            return _IN_PROJECT[match[1]]
        if match := _SUBMODULE.search(name):
            return _HOOKS if match[2].startswith("hooks") else _GIT_CONFIG
        return None

    @cached_property
    def _index(self) -> dict[str, tuple[str, Place]]:
        index = {}
        for path, place in located(self._scene.site):
            real, entries = self._resolve(path, list_it=place.folder)
            links = [os.path.realpath(f"{real}/{name}") for name, link in (entries or {}).items() if link]
            # A masked systemd unit is a link to /dev/null.
            for spelling in (path, real, *(link for link in links if not link.startswith("/dev/"))):
                if spelling != "/dev/null":
                    index[spelling.lower()] = (spelling, place)
        return index

    def _resolve(self, path: str, list_it: bool) -> tuple[str, dict[str, bool] | None]:
        """realpath, sparing the system calls for the many places whose folder does not exist."""
        if path in self._folders and not list_it:
            return self._folders[path]
        parent, _, name = path.rpartition("/")
        real_parent = self._resolve(parent or "/", list_it=False)[0] if path != "/" else "/"
        real = f"{real_parent.rstrip('/')}/{name}"
        exists = os.access(real, os.F_OK, follow_symlinks=False)
        if exists and os.path.islink(real):
            real = os.path.realpath(real)
        entries = None
        if exists and list_it:
            with suppress(OSError), os.scandir(real) as listing:
                entries = {entry.name: entry.is_symlink() for entry in listing}
        self._folders[path] = (real, entries)
        return real, entries

    def _hard_link(self, path: str) -> tuple[str, Place] | None:
        with suppress(OSError):
            if os.path.isfile(path) and os.stat(path).st_nlink > 1:
                for other, place in self.below("/"):
                    if os.path.isfile(other) and os.path.samefile(path, other):
                        return other, place
        return None


def _globbed(path: str, globs: tuple[str, ...], site: Site) -> bool:
    for glob in globs:
        start = site.real_home if glob.startswith("~/") else "" if glob.startswith("/") else "*/"
        pattern = start + glob.removeprefix("~").rstrip("/")
        if fnmatch.fnmatchcase(path, pattern) or fnmatch.fnmatchcase(path, pattern + "/*"):
            return True
    return False


def touches_authority(place: Place, before: str, after: str | None) -> bool:
    """Whether a change matters, for places where only some keys do. `after` is None when it cannot be known."""
    if after == before:
        return False
    if place.keys is None:
        return True
    if after is None:
        return not place.everyday
    if place.path == "pyproject.toml" and not _NAMES_A_SOURCE.search(before + after):  # spares two parses
        return False
    try:
        new = settings(after, place)
    except Unreadable:
        return not place.everyday  # a file that the agent cannot read loses its hooks
    try:
        return new != settings(before, place)
    except Unreadable:
        return bool(new)
