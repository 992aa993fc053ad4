"""What a command would do, and the reading of one program's arguments."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from egressproxy.guard.shell.words import UNKNOWN, shown


@dataclass(frozen=True)
class Run:
    """One program that would start, with wrappers such as `sudo` and `env` taken off."""

    argv: tuple[str, ...]
    cwd: str
    stdin: str = ""
    environment: tuple[tuple[str, str | None], ...] = ()  # set or removed for this program alone
    cleared: bool = False  # started by `env -i`

    @property
    def name(self) -> str:
        return os.path.basename(self.argv[0]) if self.argv else ""

    @property
    def args(self) -> tuple[str, ...]:
        return self.argv[1:]

    def path(self, word: str) -> str:
        return os.path.join(self.cwd, word)

    def __str__(self) -> str:
        text = shown(" ".join(self.argv))
        return text if len(text) <= 120 else text[:117] + "..."


@dataclass(frozen=True)
class Write:
    """A change to one path. `tree` means everything below it too, copied from `origin` where that is known."""

    path: str
    content: str = UNKNOWN
    append: bool = False
    remove: bool = False
    tree: bool = False
    origin: str | None = None


@dataclass
class Effects:
    runs: list[Run] = field(default_factory=list)
    writes: list[Write] = field(default_factory=list)
    reads: list[str] = field(default_factory=list)  # files whose text goes into a pipe, a file or a shell
    exports: list[tuple[str, str | None]] = field(default_factory=list)  # None: unset
    foreign_code: list[Run] = field(default_factory=list)
    fork_bomb: bool = False
    understood: bool = True


@dataclass(frozen=True)
class Arguments:
    options: list[tuple[str, str]]
    operands: list[str]

    def has(self, *names: str) -> bool:
        return any(name in names for name, _ in self.options)

    def values(self, *names: str) -> list[str]:
        return [value for name, value in self.options if name in names]


def read_arguments(args: Sequence[str], valued: Collection[str] = (), *, stop: bool = False) -> Arguments:
    """Split as getopt does. `valued` options take a value; with `stop`, the first operand ends the options."""
    options: list[tuple[str, str]] = []
    operands: list[str] = []
    rest = iter(args)
    for arg in rest:
        if arg == "--":
            operands += rest
        elif arg.startswith("--"):
            name, equals, value = arg.partition("=")
            options.append((name, next(rest, "") if name in valued and not equals else value))
        elif arg.startswith("-") and len(arg) > 1:
            for index, letter in enumerate(arg[1:], 2):
                if f"-{letter}" in valued:
                    options.append((f"-{letter}", arg[index:] or next(rest, "")))
                    break
                options.append((f"-{letter}", ""))
        else:
            operands.append(arg)
            if stop:
                operands += rest
    return Arguments(options, operands)


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


def git_command(run: Run) -> tuple[Arguments, str, list[str]]:
    """git's own options, the subcommand and its arguments."""
    own = read_arguments(run.args, names("-C -c --git-dir --work-tree --namespace --config-env"), stop=True)
    return own, "".join(own.operands[:1]), own.operands[1:]
