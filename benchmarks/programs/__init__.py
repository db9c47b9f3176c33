"""Programs that are not plain training loops: named ones, and generated ones.

They download nothing, and run on the simulator or on a GPU. To run one alone:

    gpumem simulate --memory 80GiB --max-steps all -- python -m benchmarks.programs decode
"""

from benchmarks.programs import phases
from benchmarks.programs.generator import Recipe, generate
from benchmarks.programs.phases import EmptyCache, Load, Phase, Phases
from benchmarks.programs.program import Program
from benchmarks.units import KIB, MIB
from benchmarks.workloads.workload import Framework

__all__ = ["PROGRAMS", "Program", "describe_programs", "find_program"]


def _mib(*sizes: float) -> tuple[int, ...]:
    return tuple(int(size * MIB) for size in sizes)


def _of(*parts: Phase) -> Phases:
    return Phases(parts)


PROGRAMS = {
    program.name: program
    for program in (
        Program(
            "serving",
            "1,000 requests of up to 4,096 tokens on two streams, 32 open at a time",
            _of(
                Load(_mib(32, 8, 8, 32, 112, 112, 112), layers=16),
                phases.Serve(1000, 32, 4096, (16 * KIB,) * 4, (8 * KIB, 28 * KIB, 28 * KIB), 2),
                EmptyCache(),
            ),
        ),
        Program(
            "decode",
            "A KV cache of 32 blocks grows by 64 KiB each for 600 tokens",
            _of(Load(_mib(96), layers=48), phases.Decode(32, 64 * KIB, 256, 600, 16_384_000)),
        ),
        Program(
            "llama-decode",
            "transformers' Llama, 0.9B, answers two batches of 32 prompts",
            "benchmarks.programs.llama_decode:decode",
        ),
        Program(
            "video",
            "2,000 frames need scratch space, and the last 64 frames' features are kept",
            _of(phases.Frames(2000, _mib(190, 95, 47), _mib(6, 7, 8, 9, 10), 64, 420 * MIB)),
        ),
        Program(
            "model-swap",
            "Three models take turns ten times, with empty_cache between them",
            _of(
                phases.Swap(
                    (
                        Load(_mib(9, 9, 36, 36), layers=12),
                        Load(_mib(3.2, 12.5, 25, 6.4), layers=100),
                        Load(_mib(2.3, 4.5, 9), layers=10),
                    ),
                    rounds=10,
                )
            ),
        ),
        Program(
            "empty-cache",
            "40 training steps, each followed by empty_cache",
            "benchmarks.programs.pytorch_programs:train_with_empty_cache",
        ),
        Program(
            "start-up",
            "A 70B model in 8 bits is loaded, then 12 GiB of KV cache",
            _of(Load(_mib(64, 8, 8, 64, 224, 224, 224), layers=80), Load(_mib(156.8), layers=80)),
        ),
        Program(
            "queue",
            "100 batches of 21 tensors go to another process through torch.multiprocessing",
            "benchmarks.programs.pytorch_programs:send_batches",
        ),
        Program(
            "tiles",
            "Of 20,000 tiles of 192 KiB one in 40 is kept, then 8 GiB are needed",
            _of(
                Load(_mib(144), layers=64),
                phases.Sift((192 * KIB,), 20_000, one_in=40),
                EmptyCache(),
                Load(_mib(8192)),
            ),
        ),
        Program(
            "candidates",
            "20 GiB are staged; of 800 blocks of 22 MiB one in 6 is kept; then 40 GiB are needed",
            _of(
                phases.Stage(2560 * MIB, 8, stream=1),
                phases.Sift(_mib(22), 800, one_in=6),
                EmptyCache(),
                Load(_mib(40960)),
            ),
        ),
        Program(
            "adapters",
            "800 adapters of 1.75 MiB outlive their 44 GiB base, then 60 GiB are needed",
            _of(phases.Adapters(112 * MIB, _mib(1.75, 1.75), 400), EmptyCache(), Load(_mib(61440))),
        ),
        Program(
            "cuda-loop",
            "Plain CUDA: 1,000 passes each allocate and free five buffers of 4 KiB to 256 MiB",
            _of(phases.Frames(1000, _mib(64, 3, 0.25), (4 * KIB,), 1, 256 * MIB)),
            Framework.CUDA,
        ),
    )
}


def find_program(name: str) -> Program:
    """Raises ValueError if there is none."""
    if name in PROGRAMS:
        return PROGRAMS[name]
    recipe = Recipe.parse(name)
    if recipe is None:
        raise ValueError(f"{name!r} is not a program; --help lists them")
    drawn = generate(recipe)
    return Program(name, "\n".join(map(repr, drawn)), Phases(drawn))


def describe_programs() -> str:
    lines = [f"{name:14}{each.description}" for name, each in PROGRAMS.items()]
    generated = "Generated. seed-7+3:0,2 is seed 7 after mutation 3, with only its phases 0 and 2"
    return "\n".join([*lines, f"{'seed-N':14}{generated}"])
