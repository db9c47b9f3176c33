"""Keeps the stock allocators' outcomes between commands, since no change to gpumem alters them."""

import hashlib
import importlib.metadata
import pickle
import tempfile
from pathlib import Path

from benchmarks.runs import Outcome, Run


class StockCache:
    """An entry holds for one build of the simulator, and one version of the frameworks and of
    the benchmarks' sources."""

    def __init__(self, build: Path) -> None:
        inputs = [*Path(__file__).parent.rglob("*.py"), *build.glob("lib/gpumem-sim/*")]
        digest = hashlib.sha256()
        for path in sorted(filter(Path.is_file, inputs)):
            digest.update(path.read_bytes())
        for package in ("torch", "transformers"):
            digest.update(importlib.metadata.version(package).encode())
        self._folder = build / "benchmark-cache" / digest.hexdigest()[:16]

    def _path(self, run: Run) -> Path:
        return self._folder / hashlib.sha256(repr(run).encode()).hexdigest()[:32]

    def get(self, run: Run) -> Outcome | None:
        path = self._path(run)
        return pickle.loads(path.read_bytes()) if path.exists() else None

    def put(self, run: Run, outcome: Outcome) -> None:
        """Ignores a run under gpumem."""
        if run.allocator.gpumem_mode != "off":
            return
        self._folder.mkdir(parents=True, exist_ok=True)
        # Renamed into place, so that an interrupted command leaves no half of an entry.
        with tempfile.NamedTemporaryFile(dir=self._folder, delete=False) as file:
            pickle.dump(outcome, file)
        Path(file.name).replace(self._path(run))
