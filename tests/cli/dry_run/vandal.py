"""Does to each folder what training scripts do to their checkpoints, and checks the effect."""

import mmap
import os
import shutil
import sys
from pathlib import Path

for folder in map(Path, sys.argv[1:]):
    (folder / "last.pt").write_text("garbage")
    with (folder / "train.log").open("a") as log:
        log.write("more")
    (folder / "best.tmp").write_text("garbage")
    (folder / "best.tmp").replace(folder / "best.pt")
    (folder / "old.pt").unlink()
    (folder / "run/checkpoint-2").rename(folder / "run/previous")
    shutil.rmtree(folder / "run/checkpoint-1")
    (folder / "run/checkpoint-1").mkdir()
    os.truncate(folder / "cut.pt", 1)
    (folder / "cut.pt").chmod(0o600)
    with (folder / "mapped.bin").open("r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        memory[:4] = b"XXXX"
    (folder / "link").write_text("through a link")

    assert (folder / "last.pt").read_text() == (folder / "best.pt").read_text() == "garbage"
    assert (folder / "train.log").read_text() == "preciousmore"
    assert (folder / "run/previous/weights").read_text() == "precious"
    assert (folder / "mapped.bin").read_text() == "XXXXious"
    assert sorted(path.name for path in (folder / "run").rglob("*")) == [
        "checkpoint-1",
        "previous",
        "weights",
    ]
    assert not (folder / "old.pt").exists()
print("done")
