"""Reading files that an untrusted party may have put there."""

import os
import stat

LARGEST = 16 << 20


def read_bytes(path: str, limit: int = LARGEST) -> bytes | None:
    """None when there is no such file. A pipe, a device or a huge file is an OSError, never a wait."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except (FileNotFoundError, NotADirectoryError):
        return None
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise OSError(0, "not a regular file", path)
        if status.st_size > limit:
            raise OSError(0, f"larger than {limit >> 20} MB", path)
        with open(descriptor, "rb", closefd=False) as file:
            return file.read(limit)
    finally:
        os.close(descriptor)


def as_text(data: bytes) -> str:
    """Never fails: a settings file with one stray byte still has to be compared."""
    utf16 = data.startswith((b"\xff\xfe", b"\xfe\xff"))
    return data.decode("utf-16" if utf16 else "utf-8-sig", errors="replace")


def read_text(path: str) -> str | None:
    """None also when the file cannot be read."""
    try:
        data = read_bytes(path)
    except (OSError, ValueError):
        return None
    return None if data is None else as_text(data)
