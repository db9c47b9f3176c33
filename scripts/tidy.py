"""Runs clang-tidy on the project's C and C++ files, skipping those unchanged since they passed.

Usage: tidy.py BUILD_FOLDER [PATH_PREFIX...], after a build with Ninja.

The files that a unity build compiles together are checked together. They are joined by text, not
by #include, because some checks look only at the main file.
"""

import functools
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CONFIG = ROOT / ".clang-tidy"
# GCC 12's own stable_sort calls a deprecated function. The compiler still checks our calls.
FOR_CLANG = ("-Wno-deprecated-declarations", "-Wno-unknown-warning-option", "-Qunused-arguments")
# Clang cannot read GCC's.
PRECOMPILED_HEADER = r'-include (\S+|"[^"]+)/cmake_pch\.hxx"?'


@dataclass
class Unit:
    """One run of the compiler."""

    compiled: Path
    sources: list[Path]  # Those of the project, without the generated ones.
    flags: list[str]


def read_units(build: Path) -> list[Unit]:
    units = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        compiled = Path(entry["file"]).resolve()
        parts = [compiled]
        if compiled.parent.name == "Unity":
            parts = [Path(p).resolve() for p in re.findall('#include "(.*)"', compiled.read_text())]
        sources = [
            path
            for path in parts
            if path.suffix in (".c", ".cc")
            and path.is_relative_to(ROOT)
            and not path.is_relative_to(build)
        ]
        words = shlex.split(re.sub(PRECOMPILED_HEADER, "", entry["command"]))
        if sources:
            units[tuple(sources)] = Unit(compiled, sources, words[1 : words.index("-o")])
    return list(units.values())


def read_inputs(build: Path) -> dict[Path, list[Path]]:
    """Each compiled file, with all that the compiler read for it."""
    listing = subprocess.check_output(["ninja", "-C", build, "-t", "deps"], text=True)
    inputs: dict[Path, list[Path]] = {}
    for record in listing.split("\n\n"):
        if files := [build / line.strip() for line in record.strip().splitlines()[1:]]:
            inputs.setdefault(files[0].resolve(), []).extend(files)
    return inputs


@functools.cache
def digest(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes() if path.exists() else b"").digest()


def fingerprint(unit: Unit, inputs: list[Path]) -> str:
    """A digest of all that the verdict on a unit depends on."""
    contents = b"".join(map(digest, [*unit.sources, *inputs, CONFIG]))
    return hashlib.sha256(contents + shlex.join(unit.flags).encode()).hexdigest()


def complaints(unit: Unit, joined: Path) -> str | None:
    """What clang-tidy holds against a unit, by its own files' lines; None if it passes."""
    lines = [
        (f"{source}:{number}", text)
        for source in unit.sources
        for number, text in enumerate(source.read_text().splitlines(keepends=True), start=1)
    ]
    joined.write_text("".join(text for _, text in lines))
    result = subprocess.run(
        [
            "clang-tidy-22",
            "--quiet",
            f"--config-file={CONFIG}",
            joined,
            "--",
            *unit.flags,
            *FOR_CLANG,
        ],
        capture_output=True,
        text=True,
        check=False,
    )
    joined.unlink()
    if result.returncode == 0:
        return None
    place = re.escape(str(joined)) + r":(\d+)"
    return re.sub(place, lambda match: lines[int(match[1]) - 1][0], result.stdout or result.stderr)


def main() -> int:
    build = Path(sys.argv[1]).resolve()
    prefixes = tuple(str(ROOT / prefix) for prefix in sys.argv[2:] or ["."])
    units = [u for u in read_units(build) if any(str(s).startswith(prefixes) for s in u.sources)]
    if not units:
        sys.exit(f"tidy.py: no sources in {build}/compile_commands.json")
    units.sort(key=lambda unit: -sum(source.stat().st_size for source in unit.sources))
    inputs = read_inputs(build)
    (build / "tidy").mkdir(exist_ok=True)

    def passes(unit: Unit) -> bool:
        stamp = build / "tidy" / fingerprint(unit, inputs.get(unit.compiled, []))
        if stamp.exists():
            return True
        if (text := complaints(unit, stamp.with_suffix(unit.sources[0].suffix))) is not None:
            print(text, flush=True)
            return False
        if unit.compiled in inputs:
            stamp.touch()
        return True

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        verdicts = list(pool.map(passes, units))
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
