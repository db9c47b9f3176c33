"""Plants each bug in a copy of the checkout, and names the first test that fails."""

import argparse
import re
import shutil
import subprocess
import sys
from pathlib import Path

from planted.bugs import BUGS

ROOT = Path(__file__).resolve().parents[2]
COPY = ROOT / "build-planted"
TARGETS = ["gpumem", "simulator/all", "cli/all", "arena_test", "tests/shim/adversity/all"]
# The tests that were not written with any of these bugs in mind come first.
SUITES = [
    ["build/tests/arena_test", "--gtest_fail_fast", "--gtest_filter=RandomJobs.*"],
    [sys.executable, "-m", "pytest", "-xq", "tests/shim/adversity"],
    ["build/tests/arena_test", "--gtest_fail_fast", "--gtest_filter=-RandomJobs.*"],
]


def copy_checkout():
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).splitlines():
        source, copy = ROOT / name, COPY / name
        if source.exists() and (not copy.exists() or copy.read_bytes() != source.read_bytes()):
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, copy)
    cache = (ROOT / "build/CMakeCache.txt").read_text()
    kept = re.findall(
        r"^(?:GPUMEM_(?:CUDA_INCLUDE_DIR|DOWNLOADS)|CMAKE_\w+_LAUNCHER):.*", cache, re.M
    )
    options = [f"-D{option}" for option in [*kept, "GPUMEM_BUILD_TESTS=ON"]]
    configure = ["cmake", "-B", "build", "-G", "Ninja", "-DCMAKE_BUILD_TYPE=None", *options]
    subprocess.run(configure, cwd=COPY, check=True, stdout=subprocess.DEVNULL)


def first_failure():
    subprocess.run(["ninja", "--quiet", "-C", "build", *TARGETS], cwd=COPY, check=True)
    for suite in SUITES:
        done = subprocess.run(suite, cwd=COPY, capture_output=True, text=True, check=False)
        if done.returncode != 0:
            return re.findall(r"^(?:\[ RUN +\]|FAILED) (\S+)", done.stdout, re.M)[-1]
    return None


def main():
    parser = argparse.ArgumentParser("plant-bugs", description=__doc__)
    parser.add_argument("bugs", nargs="*", metavar="BUG", help="from bugs.py; the default is all")
    names = parser.parse_args().bugs or list(BUGS)
    if unknown := set(names) - set(BUGS):
        parser.error(f"no such bug: {', '.join(sorted(unknown))}")
    copy_checkout()
    if failure := first_failure():
        sys.exit(f"plant-bugs: {failure} fails with no bug planted")

    missed = 0
    for name in names:
        path = COPY / BUGS[name].file
        text = path.read_text()
        path.write_text(text.replace(BUGS[name].right, BUGS[name].wrong))
        failure = first_failure()
        path.write_text(text)
        print(f"{name}: {failure or 'MISSED'}", flush=True)
        missed += failure is None
    sys.exit(1 if missed else 0)


main()
