from pathlib import Path


def resident(pid, field="VmRSS"):
    """Bytes of memory now, or with `VmHWM` at the peak."""
    return int(Path(f"/proc/{pid}/status").read_text().split(f"{field}:")[1].split()[0]) * 1024
