"""Trains a Llama, one step in each turn."""

import random

from benchmarks.timing.worker import take_turns
from benchmarks.workloads.pretraining import llama_1b
from benchmarks.workloads.workload import Size

if __name__ == "__main__":
    take_turns(1 for _ in llama_1b(Size.FULL, random.Random(0)))
