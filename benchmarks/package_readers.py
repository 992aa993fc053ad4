"""What reading an artifact costs, for large honest ones and for hostile ones: CPU time and added peak memory.

python -m benchmarks.package_readers

Needs 3 GB of temporary disk space.
"""

import gzip
import os
import random
import resource
import sys
import tempfile
import time
import zipfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from egressproxy.packages.inspect import Malformed, inspect_artifact
from tests.support.artifacts import END_OF_TAR, core_metadata, tar_entry

MB = 1_000_000
TARGET_ADDED_MB = 100
MANIFEST = tar_entry("package/package.json", {"name": "demo", "version": "1.0.0"})


def wheel(path, members, method):
    with zipfile.ZipFile(path, "w", method, compresslevel=1) as archive:
        for name, pieces in members:
            with archive.open(name, "w", force_zip64=True) as member:
                member.writelines(pieces)
        archive.writestr("demo-1.dist-info/METADATA", core_metadata("demo", "1"))


def tarball(path, pieces):
    with gzip.open(path, "wb", 1) as file:
        file.write(MANIFEST)
        file.writelines(pieces)


def stored_wheel(path):
    wheel(path, [("demo/weights.bin", [os.urandom(MB)] * 3000)], zipfile.ZIP_STORED)


def deflated_wheel(path):
    half_random = bytes(random.Random(1).choices(range(16), k=MB))
    wheel(path, [("demo/library.so", [half_random] * 300)], zipfile.ZIP_DEFLATED)


def many_files(path):
    wheel(path, ((f"demo/{number}.py", []) for number in range(200_000)), zipfile.ZIP_STORED)


def too_many_entries(path):
    tarball(path, [tar_entry("package/a") * 1000] * 501)


def declared_bomb(path):
    wheel(path, [("demo/zeros", [bytes(MB)] * 600)], zipfile.ZIP_DEFLATED)


def undeclared_bomb(path):
    tarball(path, [END_OF_TAR, *[bytes(MB)] * 600])


def largest_manifest(path):
    tarball(path, [tar_entry("package/package.json", {f"{number:030}": {} for number in range(199_000)})])


CASES = {
    "A 3 GB wheel, stored": (stored_wheel, "demo-1-py3-none-any.whl", "read"),
    "A wheel that inflates to 300 MB": (deflated_wheel, "demo-1-py3-none-any.whl", "read"),
    "A wheel of 200,000 files": (many_files, "demo-1-py3-none-any.whl", "read"),
    "A package.json at the limits": (largest_manifest, "demo.tgz", "read"),
    "A tarball past the limit of entries": (too_many_entries, "demo.tgz", "refused"),
    "A wheel that declares 600 MB of zeros": (declared_bomb, "demo-1-py3-none-any.whl", "refused"),
    "A tarball with 600 MB of zeros after its end": (undeclared_bomb, "demo.tgz", "refused"),
}


def peak_mb():
    # A child's ru_maxrss starts from its parent's, so this is only right in a process that a small parent spawned.
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (MB if sys.platform == "darwin" else 1000)


def measure(path):
    memory, start = peak_mb(), time.process_time()
    try:
        inspect_artifact(path, "npm" if path.suffix == ".tgz" else "pypi", path.name)
        outcome = "read"
    except Malformed:
        outcome = "refused"
    return outcome, time.process_time() - start, peak_mb() - memory


def in_new_process(function, path):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, path).result()


def main():
    met = True
    for title, (build, filename, expected) in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            in_new_process(build, Path(folder, filename))
            outcome, seconds, memory = in_new_process(measure, Path(folder, filename))
        print(f"{title:<46} {outcome:<8} {seconds:6.2f} s CPU  {memory:+5.0f} MB", flush=True)
        met = met and outcome == expected and memory < TARGET_ADDED_MB
    print(f"Target, each as expected with under {TARGET_ADDED_MB} MB added: {'met' if met else 'missed'}")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
