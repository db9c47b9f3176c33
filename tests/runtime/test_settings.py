"""Settings, as a process that uses CUDA meets them."""

import json
import os
import re

import pytest
from support.jobs import GIB, GPUMEM, MIB, PROGRAMS, ROOT, run, simulate

PROGRAM = [PROGRAMS / "runtime_scenarios", "blocks_keep_their_bytes"]


def run_with(*settings, program=PROGRAM, **options):
    """Sets the variables inside the simulation, past the command's own checks."""
    job = simulate(["env", *settings, *program], flags=["--strict"], **options)
    job.log = [line for line in job.stderr.splitlines() if "simulated GPU of" not in line]
    return job


@pytest.mark.parametrize("command", ["run", "simulate"])
def test_the_reference_says_what_the_help_does(command):
    help_text = run([GPUMEM, command, "--help"]).stdout
    expected = []
    for flag, values, meaning, variable in re.findall(
        r"(--[a-z-]+)( \S+|)\s+(.*) \[(GPUMEM_\w+)\]", help_text
    ):
        forms = values.strip().split("|") if values else ["1", "0"]
        expected.append(f"| `{variable}` | `{flag}` | `{'`, `'.join(forms)}` | {meaning} |")
    page = (ROOT / "docs/settings.md").read_text().splitlines()
    assert len(expected) == help_text.count("[GPUMEM_") > 0
    assert [line for line in page if line.startswith("| `GPUMEM_")] == expected


def test_the_start_line_says_what_is_in_force():
    job = run_with("GPUMEM_POLICY= Reserve:1.5 gb\r")
    assert job.log[0].endswith("8 GiB), mode replace, policy reserve:1.5GiB")
    assert job.events("start")[0]["policy"] == "reserve:1.5GiB"


@pytest.mark.parametrize(
    ("setting", "accepted"),
    [
        ("GPUMEM_MODE=fast", "replace, observe, off"),
        ("GPUMEM_POLICY=reserve:20", "20GiB"),
        ("GPUMEM_LIMIT=0", "above zero"),
        ("GPUMEM_HEADROOM=1,5G", "comma"),
        ("GPUMEM_LOG_LEVEL=loud", "quiet, warning, info, debug"),
    ],
)
def test_a_bad_value_stops_the_process_with_one_line(setting, accepted):
    (line,) = run_with(setting, status=2).log
    assert line.startswith(f"gpumem: {setting.split('=')[0]}: ")
    assert accepted in line


def test_off_ignores_every_other_setting():
    job = run_with("GPUMEM_MODE=off", "GPUMEM_POLICY=nonsense")
    assert not [line for line in job.log if "POLICY" in line or "version" in line]
    assert job.stats["calls"]["cuMemCreate"] == 0


def test_a_misspelt_name_gets_a_warning_and_the_job_runs():
    job = run_with("GPUMEM_POLCY=grow", "GPUMEM_LOG_LEVEL=warning")
    assert job.log == [
        "gpumem: GPUMEM_POLCY is not a setting and is ignored; the nearest is GPUMEM_POLICY"
    ]


def test_quiet_prints_nothing_and_still_reports():
    job = run_with("GPUMEM_LOG_LEVEL=quiet", "GPUMEM_POLCY=grow")
    assert job.log == []
    assert [event["event"] for event in job.report] == ["start", "summary"]


def test_debug_tells_what_the_probe_found():
    assert any("passed the probe" in line for line in run_with("GPUMEM_LOG_LEVEL=debug").log)
    assert not any("passed the probe" in line for line in run_with().log)


def test_grow_takes_only_what_is_needed():
    assert run_with().stats["devices"][0]["peak_bytes"] == 46 * MIB


@pytest.mark.parametrize(("amount", "held"), [("1GiB", GIB), ("25%", 2 * GIB), ("2M", 46 * MIB)])
def test_reserve_takes_its_amount_at_first_use_and_grows_beyond(amount, held):
    job = run_with(f"GPUMEM_POLICY=reserve:{amount}")
    assert job.stats["devices"][0] == {"peak_bytes": held, "last_bytes": held}


def test_reserve_fails_at_once_if_the_memory_is_not_there():
    job = run_with("GPUMEM_POLICY=reserve:9GiB", status=2)
    assert "GPUMEM_POLICY: cannot reserve 9 GiB" in job.log[-1]
    assert "only 8 GiB is free" in job.log[-1]


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("GPUMEM_LIMIT=4G", "GPUMEM_LIMIT leaves only 4 GiB"),
        ("GPUMEM_HEADROOM=3G", "only 5 GiB is free outside GPUMEM_HEADROOM"),
    ],
)
def test_reserve_names_the_setting_that_is_in_its_way(setting, cause):
    assert run_with("GPUMEM_POLICY=reserve:6GiB", setting, status=2).log[-1].endswith(cause)


def test_reserved_memory_is_given_up_rather_than_fail_the_job():
    program = [PROGRAMS / "driver_scenarios", "the_programs_own_pages_get_idle_memory"]
    job = run_with("GPUMEM_POLICY=reserve:90%", program=program)
    assert job.stats["calls"]["cuMemRelease"] > 100


def test_logs_and_reports_append_at_their_expanded_paths(tmp_path):
    for _ in range(2):
        job = run_with("RANK=3", "GPUMEM_LOG=logs/rank%r.txt", "GPUMEM_REPORT=reports/")
        assert job.log == []
    assert (tmp_path / "logs" / "rank3.txt").read_text().count("gpumem: rank 3: version") == 2
    reports = list((tmp_path / "reports").iterdir())
    assert len(reports) == 2
    for report in reports:
        start = json.loads(report.read_text().splitlines()[0])
        assert report.name == f"gpumem-{os.uname().nodename}-rank3-{start['pid']}.jsonl"


@pytest.mark.parametrize("variable", ["GPUMEM_LOG", "GPUMEM_REPORT"])
@pytest.mark.parametrize("path", ["/dev/null/nowhere", "/dev/full"])
def test_an_unwritable_output_costs_one_warning(variable, path):
    job = run_with(f"{variable}={path}")
    assert len([line for line in job.log if "cannot" in line]) == 1
    assert any("mode replace" in line for line in job.log)
