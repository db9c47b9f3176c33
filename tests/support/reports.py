"""Made-up reports, for jobs too large or too unlucky to run, and `gpumem report` on them."""

import json
from pathlib import Path

from support import jobs
from support.jobs import GIB, MIB

START = 1_800_000_000


def site(line, file="/src/train.py", function="train", **more):
    frame = {"file": file, "line": line, "function": function}
    return frame | {"stack": [frame]} | more


class Process:
    """Writes what the library would, one second for each event. Methods return the process."""

    def __init__(self, rank=0, *, start=START, **stamp):
        self.stamp = {"run_id": "job7", "host": f"node{rank // 8}", "pid": 100 + rank, "rank": rank}
        self.stamp |= stamp
        self.time = start
        self.device = rank % 8
        self.step = 0
        self.peak = 0
        self.events = []
        self.add("start", format=1, version="0.1.0", mode="replace", policy="grow")

    def add(self, event, **fields):
        self.events.append({"event": event, "time": self.time} | self.stamp | fields)
        self.time += 1
        return self

    def _found(self, event, **fields):
        return self.add(event, **({"device": self.device, "step": self.step} | fields))

    def steps(self, count, peak=4 * GIB, growth=0):
        for _ in range(count):
            self.step += 1
            now = peak + growth * self.step
            self.peak = max(self.peak, now)
            first = {"usable_bytes": 15 * GIB} if self.step == 1 else {}
            figures = {"live_bytes": now - peak // 2, "held_bytes": self.peak + 8 * MIB}
            self._found("step", peak_live_bytes=now, **figures, **first)
        return self

    def leak(self, state, where=None, rate=64 * MIB, until_full=100, **more):
        fields = {"state": state, "bytes_per_step": rate, "steps_until_full": until_full}
        return self._found("leak", **fields, **(where or site(41)), **more)

    def leaks(self, where=None, rate=64 * MIB, **more):
        """Eight steps, in which a line becomes suspect and then growing."""
        self.steps(2, growth=rate).leak("suspect", where, rate)
        return self.steps(3, growth=rate).leak("growing", where, rate, **more).steps(3, growth=rate)

    def forecast(self):
        kept = [site(46, bytes=3 * GIB)]
        return self._found("forecast", needed_bytes=17 * GIB, usable_bytes=15 * GIB, sites=kept)

    def oom(self, where=None, verdict="too much is alive at the peak", neighbour="python eval.py"):
        breakdown = dict.fromkeys(
            ["frees_in_flight", "rounding", "idle", "other_libraries", "unknown"], 0
        )
        breakdown |= {"tensors": 12 * GIB, "other_processes": 3 * GIB}
        breakdown |= {"context": 512 * MIB, "free": 512 * MIB}
        other = {"pid": 9, "bytes": 3 * GIB, "name": neighbour, "sibling": False, "rank": None}
        return self._found(
            "oom",
            step=self.step + 1,
            cause="peak",
            verdict=verdict,
            request=where or site(30),
            requested_bytes=2 * GIB,
            shortfall_bytes=1536 * MIB,
            total_bytes=16 * GIB,
            breakdown=breakdown,
            phases={"forward": 12 * GIB},
            sites=[(where or site(30)) | {"bytes": 9 * GIB}],
            libraries=[],
            processes=[other],
            process_list="listed",
        )

    def ends(self, sites=None, total=16 * GIB):
        usual = [
            site(30, phase="forward", bytes=self.peak - 2 * GIB),
            site(12, phase="set-up", bytes=GIB),
        ]
        return self.add(
            "summary",
            device=self.device,
            steps=self.step,
            peak_live_bytes=self.peak,
            peak_held_bytes=self.peak + 8 * MIB,
            total_bytes=total,
            judged=self.step > 1,
            suspect_lines=0,
            sites=usual if sites is None else sites,
        )


def healthy(rank=0, peak=4 * GIB, **options):
    return Process(rank, **options).steps(8, peak).ends()


def text(*processes):
    """As in a file that they share."""
    events = sorted((it for process in processes for it in process.events), key=lambda e: e["time"])
    return "".join(
        json.dumps(it, separators=(",", ":"), ensure_ascii=False) + "\n" for it in events
    )


def save(*processes, name="job.jsonl"):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text(*processes).encode(errors="surrogateescape"))
    return path


def report(*arguments, **options):
    return jobs.run([jobs.GPUMEM, "report", *arguments], **options)


def summary(*arguments, **options):
    return report(*arguments, "--json", **options).result


def kinds(summary):
    return [finding["kind"] for finding in summary["findings"]]
