"""Changes what a simulated job preloads, after `gpumem simulate` has chosen."""

from support import jobs


def system_library(name):
    path = jobs.run(["gcc", f"-print-file-name={name}"]).stdout.strip()
    assert path.startswith("/"), f"{name} is not installed; scripts/setup test installs it"
    return path


def preloading(libraries, command):
    """`command`, with `libraries` in the place of libgpumem.so and before the stand-ins."""
    first = ":".join(map(str, libraries))
    return ["sh", "-c", 'LD_PRELOAD=$0:${LD_PRELOAD#*libgpumem.so:} exec "$@"', first, *command]
