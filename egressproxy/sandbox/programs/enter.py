"""Runs a command in another tool's cell, and stands in for it: same input, output, signals and exit.

Usage: $EGRESSPROXY_ENTER TOOL [--] COMMAND...

Only the agent's cell has this program and its socket. It runs once for every shell call, so it uses the C modules
behind `socket` and `signal`, which load in a fraction of the time.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import marshal
import os
import sys

CANNOT_ENTER = 126
RELAYED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGWINCH")


def describe(argv: list[str]) -> int:
    # Python adds LC_CTYPE to its own environment, so take the one that we were started with.
    with open("/proc/self/environ", "rb") as file:
        pairs = [entry.partition(b"=") for entry in file.read().split(b"\0")]
    environment = {name: value for name, _, value in pairs if name and name != b"EGRESSPROXY_ENTER"}
    description = os.memfd_create("command")
    with open(description, "wb", closefd=False) as file:
        marshal.dump(([os.fsencode(word) for word in argv], environment, os.getcwdb(), os.umask(0)), file)
    return description


def release_terminal() -> None:
    """Give up a terminal that was made for this command, so that it can take it and get Ctrl-C and /dev/tty."""
    if os.isatty(0) and os.getsid(0) == os.getpid():
        import contextlib
        import fcntl
        import termios

        _signal.signal(_signal.SIGHUP, _signal.SIG_IGN)
        with contextlib.suppress(OSError):
            fcntl.ioctl(0, termios.TIOCNOTTY)


def run(tool: str, argv: list[str]) -> int:
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:  # fills in a closed standard stream
        pass
    os.close(spare)
    release_terminal()
    launcher = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    launcher.connect(os.path.join(os.path.dirname(sys.argv[0]), "enter.sock"))
    rights = b"".join(number.to_bytes(4, sys.byteorder) for number in (describe(argv), 0, 1, 2))
    launcher.sendmsg([os.fsencode(tool)], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, rights)])
    for name in RELAYED:
        _signal.signal(getattr(_signal, name), lambda number, _: launcher.send(bytes([number])))
    try:
        answer = launcher.recv(4096)
    except ConnectionResetError:  # the command ended with a signal of ours unread; its status is still queued
        answer = launcher.recv(4096)
    if not answer.lstrip(b"-").isdigit():
        raise OSError(answer.decode(errors="replace") or "its sandbox has ended")
    return int(answer)


def main() -> None:
    tool, *argv = sys.argv[1:] or [""]
    if argv[:1] == ["--"]:
        del argv[0]
    if not tool or not argv:
        sys.exit("usage: $EGRESSPROXY_ENTER TOOL [--] COMMAND...")
    try:
        code = run(tool, argv)
    except OSError as error:
        print(f"egressproxy: cannot run a command as {tool}: {error}", file=sys.stderr, flush=True)
        code = CANNOT_ENTER
    if code < 0:
        if -code != _signal.SIGKILL:
            _signal.signal(-code, _signal.SIG_DFL)
        os.kill(os.getpid(), -code)
        code = 128 - code
    os._exit(code)


if __name__ == "__main__":
    main()
