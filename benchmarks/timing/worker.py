"""The Python side of a race's worker."""

import sys
import time
from collections.abc import Callable, Iterator, Mapping

# Takes one turn for each value that it yields, which is the number of operations in that turn.
Program = Callable[..., Iterator[int]]


def take_turns(turns: Iterator[int]) -> None:
    """For each line of input, takes a turn and prints an operation's nanoseconds of CPU time."""
    for _ in sys.stdin:
        # The process's time, since frameworks have threads of their own.
        start = time.process_time_ns()
        operations = next(turns)
        print((time.process_time_ns() - start) / operations, flush=True)


def serve(programs: Mapping[str, Program]) -> None:
    """Runs the program that the command line names, with the numbers that follow its name."""
    take_turns(programs[sys.argv[1]](*map(int, sys.argv[2:])))
