"""Writes a program's requests as a CSV trace, for `gpumem replay`."""

import itertools
from pathlib import Path
from typing import TextIO

from benchmarks.programs.program import Block, Body, Device


class _TracedBlock:
    def __init__(self, file: TextIO, columns: str) -> None:
        self._file, self._columns = file, columns
        file.write(f"alloc,{columns}\n")

    def __del__(self) -> None:
        self._file.write(f"free,{self._columns}\n")


class _CsvDevice(Device):
    def __init__(self, file: TextIO) -> None:
        super().__init__()
        self._file, self._ids = file, itertools.count(1)

    def start(self) -> None:
        self._file.write("op,id,bytes,stream\n")

    def allocate(self, size: int, stream: int = 0) -> Block:
        return _TracedBlock(self._file, f"{next(self._ids)},{size},{stream}")

    def release_cached_memory(self) -> None:
        """The format has no row for this."""


def write_csv(body: Body, path: Path) -> None:
    with path.open("w") as file:
        body(_CsvDevice(file))
