"""Times `gpumem report --html` on made-up reports of a large job, in which one rank leaks."""

import argparse
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

MIB = 1 << 20
GIB = 1 << 30
START = 1_800_000_000
LEAKING_RANK = 5
LEAK = 2 * MIB


def _opening(event: str, rank: int) -> str:
    return (
        f'{{"event":"{event}","time":%.3f,"run_id":"4815162","host":"node{rank // 8:03}",'
        f'"pid":{20000 + rank},"rank":{rank},'
    )


def _line(event: str, rank: int, step: int, fields: dict[str, object]) -> str:
    members = json.dumps(fields, separators=(",", ":"))[1:]
    return _opening(event, rank) % (START + step) + members + "\n"


def _live(rank: int, step: int) -> int:
    return 30 * GIB + rank % 7 * 200 * MIB + (step * LEAK if rank == LEAKING_RANK else 0)


def _peak(rank: int, step: int) -> int:
    evaluation = 9 * GIB if step % 1000 == 0 else 0
    return _live(rank, step) + 14 * GIB + (step * 37 + rank) % 101 * 10 * MIB + evaluation


def step_lines(rank: int, steps: range) -> str:
    line = _opening("step", rank) + (
        f'"device":{rank % 8},"step":%d,"live_bytes":%d,"peak_live_bytes":%d,"held_bytes":%d}}\n'
    )
    return "".join(
        line % (START + step, step, _live(rank, step), peak, peak + 64 * MIB)
        for step in steps
        for peak in [_peak(rank, step)]
    )


def _site(line: int) -> dict[str, object]:
    own = {"file": "/src/model.py", "line": line, "function": "forward"}
    library = {"file": "/env/lib/site-packages/torch/nn/modules/module.py", "function": "_call"}
    return own | {"stack": [*(library | {"line": i} for i in range(1, 40)), own]}


def whole_report(rank: int, steps: int) -> str:
    start = {"format": 1, "version": "0.1.0", "mode": "replace", "policy": "grow"}
    text = _line("start", rank, 0, start) + step_lines(rank, range(1, steps + 1))
    if rank == LEAKING_RANK:
        leak = {"bytes_per_step": LEAK, "steps_until_full": 12_000}
        for step, state in [(2, "suspect"), (5, "growing")]:
            verdict = {"device": rank % 8, "step": step, "state": state}
            text += _line("leak", rank, step, verdict | leak | _site(1))
    peak = max(_peak(rank, step) for step in range(max(steps - 1000, 1), steps + 1))
    summary = {"device": rank % 8, "steps": steps, "judged": True, "total_bytes": 80 * GIB}
    summary |= {"peak_live_bytes": peak, "peak_held_bytes": peak + 64 * MIB}
    sites = [_site(line) | {"bytes": peak >> line} for line in range(1, 11)]
    return text + _line("summary", rank, steps, {**summary, "sites": sites})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--gpumem", default=Path(__file__).parents[1] / "build/bin/gpumem")
    parser.add_argument("--html", help="keep the page here")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        size = sum(
            Path(folder, f"{rank}.jsonl").write_text(whole_report(rank, arguments.steps))
            for rank in range(arguments.ranks)
        )
        page = arguments.html or Path(folder, "job.html")
        began = time.monotonic()
        process = subprocess.Popen([arguments.gpumem, "report", folder, "--html", page])
        _, status, usage = os.wait4(process.pid, 0)
        elapsed = time.monotonic() - began
    if status != 0:
        raise SystemExit("gpumem report failed")
    print(
        f"\n{arguments.ranks} ranks of {arguments.steps} steps, {size / GIB:.2f} GiB: "
        f"{usage.ru_utime + usage.ru_stime:.1f} s of CPU, {elapsed:.1f} s in all, "
        f"{usage.ru_maxrss / 1024:.0f} MiB resident at most"
    )


if __name__ == "__main__":
    main()
