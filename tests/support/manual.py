"""Runs the commands that the docs show."""

import os
import re
import sys
from pathlib import Path

from support.jobs import GPUMEM, ROOT

# A reader's PATH: the command, and the environment's Python.
PATH = os.pathsep.join([str(GPUMEM.parent), str(Path(sys.executable).parent), os.environ["PATH"]])


def examples(page, language="sh"):
    """The page's blocks in that language, by the heading above them."""
    found = {}
    for section in re.split(r"^#+ ", (ROOT / "docs" / page).read_text(), flags=re.M)[1:]:
        if blocks := re.findall(rf"^```{language}\n(.*?)^```", section, flags=re.M | re.S):
            found[section.partition("\n")[0]] = "".join(blocks)
    return found


def in_plain_shell(script):
    """For `simulate`: runs `script` where the GPUs are there, and the library is not preloaded."""
    return ["bash", "-ec", f"LD_PRELOAD=${{LD_PRELOAD#*libgpumem.so:}}\n{script}"]
