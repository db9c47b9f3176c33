"""The wheel, which pip builds from a git URL of the working tree."""

import io
import json
import re
import site
import sys
import zipfile
from pathlib import Path

import pytest
from elftools.elf.elffile import ELFFile
from package import installed
from support import jobs

NO_PROGRAMS = {"PATH": "/nonexistent", "PYTHONPATH": ""}


def script(name, *arguments):
    job = jobs.run([jobs.ROOT / "scripts" / name, *arguments], timeout=3600)
    return Path(job.stdout.strip())


def pip(python, *words, env=None):
    jobs.run(
        [sys.executable, "-m", "pip", "--python", python, *words], env=NO_PROGRAMS | (env or {})
    )


def make_environment(folder):
    """A virtual environment that borrows this one's pip and PyTorch."""
    jobs.run([sys.executable, "-m", "venv", "--without-pip", folder])
    [packages] = folder.glob("lib/python*/site-packages")
    (packages / "tests.pth").write_text(site.getsitepackages()[0])
    return folder


@pytest.fixture(scope="module")
def wheel():
    return script("build-wheel")


@pytest.fixture(scope="module")
def contents(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


@pytest.fixture(scope="module")
def environment(wheel, tmp_path_factory):
    folder = make_environment(tmp_path_factory.mktemp("wheel") / "my environment")
    pip(folder / "bin/python", "install", "--no-index", wheel)
    return folder


@pytest.mark.usefixtures("wheel")
def test_with_no_compiler_it_installs_finds_the_examples_leak_and_uninstalls():
    build, install, train = installed.documented_lines("The wheel")
    assert build == "scripts/build-wheel"  # The fixture has run it.
    folder = make_environment(Path("another environment").resolve())
    env = NO_PROGRAMS | {"PATH": str(folder / "bin")}
    jobs.run(["/bin/sh", "-c", f"python -m {install}"], env=env)
    installed.assert_found_the_leak(installed.simulate(folder, train.split(), env=env))

    pip(folder / "bin/python", "uninstall", "--yes", "libgpumem")
    assert not [name for name in installed.files_in(folder) if "gpumem" in name]


def test_the_python_package_reaches_the_installed_library(environment):
    source = "import gpumem, json; print(json.dumps([gpumem.__file__, gpumem.is_active()]))"
    command = [environment / "bin/gpumem", "run", "--", environment / "bin/python", "-c", source]
    path, is_active = jobs.run(command, env=NO_PROGRAMS).result
    assert Path(path).is_relative_to(environment)
    assert is_active


@pytest.mark.parametrize("version", ["3.10", "3.14"])
def test_it_installs_for_one_user_of_another_python_and_runs_through_a_link(wheel, version):
    python = script("find-python", version)
    home = Path("home").resolve()
    env = {"PYTHONUSERBASE": str(home), "PIP_BREAK_SYSTEM_PACKAGES": "1"}
    pip(python, "install", "--user", "--no-index", wheel, env=env)
    Path("link").symlink_to(home / "bin/gpumem")
    assert jobs.run(["./link", "path"]).stdout == f"{home}/lib/libgpumem.so\n"
    source = "import gpumem; print(gpumem.is_active())"
    job = jobs.run(["./link", "run", "--", python, "-c", source], env=NO_PROGRAMS | env)
    assert job.stdout == "True\n"


def test_it_holds_all_that_cmake_installs(contents):
    installed.cmake_install(Path("prefix").resolve())
    expected = {
        name for name in installed.files_in(Path("prefix")) if not name.startswith("share/doc/")
    }
    assert {name.partition(".data/data/")[2] for name in contents} - {""} == expected
    assert {"bin/gpumem", "lib/gpumem-sim/libnccl.so.2", "include/gpumem.h"} < expected


@pytest.mark.parametrize("name", ["LICENSE", "THIRD_PARTY_NOTICES.md"])
def test_it_holds_the_licences(contents, name):
    [text] = [data for path, data in contents.items() if path.endswith(f"/licenses/{name}")]
    assert text == (jobs.ROOT / name).read_bytes()


def test_it_is_what_its_name_says(wheel):
    version = jobs.run([jobs.GPUMEM, "--version"]).stdout.split()[1]
    assert wheel.name == f"libgpumem-{version}-py3-none-manylinux_2_28_x86_64.whl"
    audit = json.loads(
        jobs.run([sys.executable, "-m", "auditwheel", "show", "--json", wheel]).stdout
    )
    family, major, minor, _ = audit["overall_tag"].split("_", 3)
    assert (family, major) == ("manylinux", "2")
    assert int(minor) <= 28


def test_it_holds_no_path_of_this_machine(contents):
    places = [str(jobs.ROOT), sys.prefix, "/pip-req-build-", "/build/deps/", "/tmp/tmp"]
    for name, data in contents.items():
        assert [place for place in places if place.encode() in data] == [], name
        if data.startswith(b"\x7fELF"):
            for tag in ELFFile(io.BytesIO(data)).get_section_by_name(".dynamic").iter_tags():
                assert getattr(tag, "rpath", getattr(tag, "runpath", "$ORIGIN")) == "$ORIGIN", name


def test_it_runs_on_glibc_2_28(environment):
    toolchain = script("find-toolchain")
    libraries = toolchain / "x86_64-conda-linux-gnu/sysroot/lib64"
    search = f"{libraries}:{toolchain}/lib"
    loader = [libraries / "ld-linux-x86-64.so.2", "--library-path", search]
    compiler = toolchain / "bin/x86_64-conda-linux-gnu-gcc"
    source = installed.CONSUMER / "main.c"
    link = f"-Wl,--dynamic-linker={loader[0]},--disable-new-dtags,-rpath={search}"
    jobs.run([compiler, "-g", source, "-I", environment / "include", link, "-ldl", "-o", "main"])

    every_symbol = {"LD_BIND_NOW": "1"}
    jobs.run([*loader, environment / "bin/gpumem", "--version"], env=every_symbol)
    job = installed.simulate(environment, ["./main"], env=every_symbol)
    assert job.result == {"glibc": "2.28", "live_bytes": 3 * jobs.MIB}
    # The wheel has its own build of libbacktrace.
    assert re.search(r"main\.c:\d+ in main .* allocate\(", job.stderr)
