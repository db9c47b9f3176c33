"""Has the preloaded library look at this Python, its PyTorch or its JAX, for `gpumem doctor`.

The arguments are the descriptor for the notes (see examination.h), the subject, and a working GPU's
number or nothing. It must get as far as its verdict on a Python as old as 3.6.
"""

import importlib.util
import os
import re
import sys
import tempfile
from pathlib import Path
from typing import Any, Callable, NoReturn  # noqa: UP035

NOTES, SUBJECT, GPU = int(sys.argv[1]), sys.argv[2], sys.argv[3]
TRIAL = bytes(range(256)) * 16
STILL_DIAGNOSED = "Jobs still run, on its own allocator. Use a release from docs/compatibility.md."
WHOSE_FAULT = (
    "If that also happens without gpumem, repair the installation. If not, set GPUMEM_MODE=observe"
    " and report it."
)


def note(kind: str, text: str, remedy: str = "") -> None:
    fields = (re.sub(r"\s+", " ", field) for field in (kind, SUBJECT, text, remedy))
    os.write(NOTES, "\t".join(fields).encode(errors="backslashreplace") + b"\n")


def conclude(result: str, text: str, remedy: str = "") -> NoReturn:
    note(result, text, remedy)
    os.write(NOTES, b"done\n")
    os._exit(0)


def library() -> Any:  # noqa: ANN401
    note("doing", "importing ctypes", "Use a Python that was built with ctypes.")
    import ctypes

    process = ctypes.PyDLL(None)
    if not hasattr(process, "gpumem_examine_python"):
        conclude(
            "failed",
            f"{sys.executable} did not load the library from LD_PRELOAD",
            "Use a Python that is linked dynamically, is not set-user-ID, and is not started by a"
            " wrapper that clears the environment.",
        )
    for part in ("python", "pytorch", "jax"):
        getattr(process, f"gpumem_examine_{part}").restype = ctypes.c_char_p
    return process


def load(module: str) -> Any:  # noqa: ANN401
    spec = importlib.util.find_spec(module)
    if spec is None or spec.origin in (None, "namespace"):
        conclude("skipped", "it is not installed in this Python")
    note("doing", f"importing {module}", WHOSE_FAULT)
    return importlib.import_module(module)


def check_python() -> NoReturn:
    examine, frame = library().gpumem_examine_python, sys._getframe()
    note("doing", "reading its frames", "Use a standard build of CPython.")
    problem = examine(b"check_python", frame.f_lineno)
    if problem:
        conclude(
            "failed",
            f"{sys.executable}: {problem.decode()}",
            "Jobs still run, but findings name no lines or holders. Use a standard build of a"
            " CPython from docs/compatibility.md.",
        )
    conclude("ok", f"{sys.version.split()[0]}, at {sys.executable}, is recognised")


def try_on_gpu(version: str, noun: str, round_trip: "Callable[[], bytes]") -> NoReturn:
    """What the library logs on the way is its own verdict on this environment."""
    if not GPU:
        conclude("ok", f"{version} is recognised; it was not tried on a GPU")
    process = library()
    note("doing", f"copying {noun} to GPU {GPU} and back", WHOSE_FAULT)
    with tempfile.TemporaryFile("r", errors="replace") as log:
        os.environ.update(GPUMEM_LOG=f"/proc/self/fd/{log.fileno()}", GPUMEM_LOG_LEVEL="warning")
        if round_trip() != TRIAL:
            conclude("failed", f"{version}: {noun} came back from GPU {GPU} changed", WHOSE_FAULT)
        lines = [re.sub(r"^gpumem: (rank \d+: )?", "", line.strip()) for line in log]
    # Python has a check of its own.
    warnings = [line for line in lines if not line.startswith("findings will name no lines")]
    if warnings:
        remedy = "Jobs will log the same. If it names a variable, unset that."
        conclude("warning", f"{version}: {warnings[0]}", remedy)
    if process.gpumem_stats(None, 0) == 0:
        conclude("failed", f"{version} used GPU {GPU} unseen by the library", STILL_DIAGNOSED)
    conclude("ok", f"{version} is recognised, and the arena served it {noun} on GPU {GPU}")


def check_pytorch() -> NoReturn:
    torch = load("torch")
    version = torch.__version__
    if not torch.version.cuda:
        conclude("warning", f"{version} is built without CUDA", "Install a build for CUDA.")
    examine = library().gpumem_examine_pytorch
    note("doing", "reading its allocator", WHOSE_FAULT)
    problem = examine()
    if problem:
        remedy = STILL_DIAGNOSED
        for variable in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
            if "backend" in os.environ.get(variable, "") and b"native" in problem:
                remedy = f"Take the backend out of {variable}."
        conclude("failed", f"{version} is not recognised: {problem.decode()}", remedy)

    def round_trip() -> bytes:
        there = torch.tensor(list(TRIAL), dtype=torch.uint8).to(f"cuda:{GPU}")
        return bytes(there.cpu().tolist())

    try_on_gpu(version, "a tensor", round_trip)


def check_jax() -> NoReturn:
    jax = load("jax")
    version = jax.__version__
    spec = importlib.util.find_spec("jax_plugins")
    folders = (spec and spec.submodule_search_locations) or ()
    plugins = [file for folder in folders for file in sorted(Path(folder).glob("*cuda*/*.so"))]
    if not plugins:
        conclude("warning", f"{version} has no plugin for CUDA", "Install jax[cuda13] or [cuda12].")
    examine = library().gpumem_examine_jax
    note("doing", f"loading {plugins[0]}", WHOSE_FAULT)
    problem = examine(os.fsencode(plugins[0]))
    if problem:
        conclude("failed", f"{version} is not recognised: {problem.decode()}", STILL_DIAGNOSED)

    def round_trip() -> bytes:
        import numpy

        # Should JAX keep its own allocator, it must not take the card from other jobs.
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        jax.config.update("jax_cuda_visible_devices", GPU)
        there = jax.device_put(numpy.frombuffer(TRIAL, numpy.uint8), jax.devices("cuda")[0])
        return bytes(numpy.asarray(there))

    try_on_gpu(version, "an array", round_trip)


# The user's settings are checked apart. Here they might reserve memory, or write to a job's files.
for name in [name for name in os.environ if name.upper().startswith("GPUMEM_")]:
    del os.environ[name]
note("doing", "starting", WHOSE_FAULT)
try:
    {"Python": check_python, "PyTorch": check_pytorch, "JAX": check_jax}[SUBJECT]()
except Exception as error:
    conclude("failed", f"{type(error).__name__}: {error}"[:600], WHOSE_FAULT)
