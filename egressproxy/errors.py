"""The errors that reach a user as a message, without a traceback."""


class EgressError(Exception):
    """Bad usage or input. The message says what happened, where, and what to do next; the command exits 2."""


class PolicyError(EgressError):
    """A policy that cannot be used."""

    def __init__(self, file: str, line: int | None, problem: str, fix: str = "") -> None:
        self.file, self.line, self.problem, self.fix = file, line, problem, fix
        where = file if line is None else f"{file}:{line}"
        super().__init__(f"{where}: {problem.rstrip('.')}" + (f". Fix: {fix}" if fix else "."))


class StoreError(EgressError):
    """The trace cannot be read or written."""


class DaemonUnavailable(EgressError):
    """No proxy answers on the control socket."""
