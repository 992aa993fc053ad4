"""Third-party programs for tests, installed on first use by the scripts in tests/tools."""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

from egressproxy.files import locked

ROOT = Path(__file__).resolve().parents[2]
# Taken at import, before any fixture swaps HOME or the proxy variables.
_ENVIRONMENT = dict(os.environ)


def tool(name):
    script = ROOT / "tests" / "tools" / f"{name}.sh"
    (ROOT / ".tools").mkdir(exist_ok=True)
    folder = (ROOT / ".tools").resolve() / name
    stamp, wanted = folder / ".installed", hashlib.sha256(script.read_bytes()).hexdigest()
    with locked(folder.with_name(f"{name}.lock")):
        if not stamp.exists() or stamp.read_text() != wanted:
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            environment = _ENVIRONMENT | {"PYTHON": sys.executable}
            subprocess.run(["bash", script, folder], check=True, env=environment, cwd=folder, stdin=subprocess.DEVNULL)
            stamp.write_text(wanted)
    return folder


if __name__ == "__main__":
    for name in sys.argv[1:] or sorted(path.stem for path in (ROOT / "tests" / "tools").glob("*.sh")):
        print(f"{name}: {tool(name)}")
