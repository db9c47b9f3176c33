"""Every command that the docs show is run, and every link between them leads somewhere."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from support import jobs, manual

PAGES = [jobs.ROOT / "README.md", *sorted((jobs.ROOT / "docs").glob("*.md"))]

# These need launchers, a kernel or an installation, which their own tests set up.
PAGES_WITH_TESTS = ("clusters.md", "doctor.md", "install.md", "notebooks.md")

# Far cheaper than importing PyTorch.
TRAIN = """
    import ctypes
    cuda, context, block = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
    assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert cuda.cuCtxSetCurrent(context) == 0
    for _ in range(8):
        assert cuda.cuMemAlloc_v2(ctypes.byref(block), 64 << 20) == cuda.cuMemFree_v2(block) == 0
        getattr(ctypes.CDLL(None), "gpumem_step", lambda: None)()
"""


def commands_of(page):
    blocks = re.findall(r"^```sh\n(.*?)^```", page.read_text(), flags=re.M | re.S)
    lines = "".join(blocks).replace("\\\n", "").splitlines()
    return [re.sub(r"\s+# .*", "", line) for line in lines]


def shown(*beginnings):
    """The commands that begin so, on the pages that have no test of their own."""
    pages = (page for page in PAGES if page.name not in PAGES_WITH_TESTS)
    return [line for page in pages for line in commands_of(page) if line.startswith(beginnings)]


def in_checkout(command, **options):
    env = {"PATH": manual.PATH, "CUDA_VISIBLE_DEVICES": ""} | options.pop("env", {})
    return jobs.run(["env", "-C", jobs.ROOT, *shlex.split(command)], env=env, **options)


def test_no_command_is_left_without_a_test():
    here = shown(
        "gpumem ", "scripts/benchmark", "scripts/demo", "scripts/gpu-check",
        "python3 build/gpu-check/", "scripts/version-matrix", "pip install .",
    )  # fmt: skip
    installing = commands_of(jobs.ROOT / "docs" / "install.md")
    testing = {"scripts/test", "scripts/test --quick", "scripts/release-check"}
    assert set(shown("")) - {*here, *installing} == testing

    tests = "".join(path.read_text() for path in (jobs.ROOT / "tests").rglob("*.py"))
    assert [page for page in PAGES_WITH_TESTS if f'examples("{page}"' not in tests] == []
    outside_fences = r"^    (?:scripts/|build/|gpumem \w+ -).*|^```(?:bash|shell|console)"
    assert [m for page in PAGES for m in re.findall(outside_fences, page.read_text(), re.M)] == []


@pytest.mark.parametrize(
    "page",
    [
        page
        for page in PAGES
        if page.name not in PAGES_WITH_TESTS
        and re.search("^gpumem ", "\n".join(commands_of(page)), re.M)
    ],
    ids=lambda page: page.name,
)
def test_a_pages_gpumem_commands_work_in_their_order(page):
    jobs.python(TRAIN, "train.py")
    env = {"PATH": manual.PATH}
    for command in (line for line in commands_of(page) if line.startswith("gpumem ")):
        if command.startswith(("gpumem run", "gpumem doctor")):
            job = jobs.simulate(manual.in_plain_shell(command), env=env)
        else:
            job = jobs.run(["bash", "-ec", command], env=env)
        if "train.py" in command:
            assert re.search("mode replace|[Ff]its|annot tell", job.stderr), command
        else:
            assert job.stdout, command


def test_pip_takes_the_checkout_as_a_package():
    """tests/package/ has pip compile the same tree, which is too slow to do twice."""
    (command,) = shown("pip install .")
    job = in_checkout(f"{command} --dry-run --no-build-isolation --check-build-dependencies")
    assert "Would install libgpumem-" in job.stdout


def test_the_demo_finds_the_leak():
    (command,) = shown("scripts/demo")
    job = in_checkout(command)
    assert "step 2: possible leak, +64 MiB per step" in job.stderr


@pytest.mark.parametrize("command", shown("scripts/benchmark programs", "scripts/benchmark search"))
def test_a_comparison_runs_on_few_programs(command):
    fewer = "--seeds 1 --mutations 1" if "search" in command else "start-up"
    job = in_checkout(f"{command} {fewer} --measures driver --no-cache", status=None)
    assert "Modelled driver time" in job.stdout, job.stderr
    assert job.status == ("MISSED" in job.stdout)


@pytest.mark.parametrize("command", shown("scripts/benchmark --"))
def test_a_memory_benchmark_runs_at_a_small_size(command):
    workload = "jax" if "jax" in command else "cnn"
    job = in_checkout(f"{command} --small --steps 1 --workloads {workload} --allocators gpumem")
    assert workload in job.stdout


def test_the_timing_benchmark_runs_on_a_small_trace():
    (command,) = shown("scripts/benchmark-timing")
    trace = Path("small.csv").resolve()
    trace.write_text("op,id,bytes,stream\nalloc,1,4096,0\nfree,1,4096,0\nstep,,,\n")
    job = in_checkout(f"{command} --heats 2 --rounds 2 --trace '{trace}' allocator")
    assert "ratio to stock" in job.stdout


def test_the_hardware_check_is_packed_and_says_that_there_is_no_gpu():
    for command in shown("scripts/gpu-check", "python3 build/gpu-check/"):
        if "--pack" in command:
            assert "Carry build/gpu-check" in in_checkout(command).stdout
        else:
            assert "nothing was checked" in in_checkout(command, status=2).stderr


@pytest.mark.parametrize("command", shown("scripts/version-matrix"))
def test_the_version_matrix_fails_for_releases_that_it_cannot_install(command):
    """Each release is several GiB, so CI goes no further than this."""
    Path("uv").symlink_to(shutil.which("false"))
    job = in_checkout(command, env={"PATH": f"{Path.cwd()}:{manual.PATH}"}, status=1)
    assert "torch==2.4.1: could not be installed" in job.stdout


def anchors_of(page):
    text = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)
    headings = re.findall(r"^#+ (.*)", text, flags=re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_to_files_and_headings():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append((page.name, path, anchor))
    assert broken == []


def test_the_readme_lists_every_page():
    readme, *pages = PAGES
    assert [page for page in pages if f"(docs/{page.name}) |" not in readme.read_text()] == []
