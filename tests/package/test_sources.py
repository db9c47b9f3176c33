"""How the build gets what it depends on, and what it does without it."""

import hashlib
import re
import shutil
import site
import tarfile
from pathlib import Path

import pytest
import tomllib
from support import jobs

DEPENDENCIES = (jobs.ROOT / "cmake/dependencies.cmake").read_text()


@pytest.fixture
def archive():
    """An upstream release."""
    Path("thing-1.0").mkdir()
    Path("thing-1.0/thing.h").write_text("the source")
    with tarfile.open("v1.0.tar.gz", "w:gz") as tar:
        tar.add("thing-1.0")
    return Path("v1.0.tar.gz").resolve()


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def fetch(archive, pinned, *flags, status=0):
    """Fetches and prints thing.h, on a machine without apt."""
    Path("fetch.cmake").write_text(f"""
        cmake_minimum_required(VERSION 3.22)
        include("{jobs.ROOT}/cmake/fetch_source.cmake")
        gpumem_fetch_source(thing
          DEBIAN t/thing/thing_1.0.orig.tar.gz {"0" * 64} UPSTREAM "{archive.as_uri()}" {pinned})
        file(READ "${{GPUMEM_THING_SOURCE_DIR}}/thing.h" text)
        message("${{text}}")""")
    command = [shutil.which("cmake"), *flags, "-P", "fetch.cmake"]
    return " ".join(jobs.run(command, env={"PATH": "/nonexistent"}, status=status).stderr.split())


def test_without_apt_sources_come_from_upstream(archive):
    assert fetch(archive, sha256(archive)) == "the source"


def test_a_changed_archive_is_refused_and_not_kept(archive):
    assert "its SHA-256 is not the pinned one" in fetch(archive, "1" * 64, status=1)
    assert not list(Path("downloads").iterdir())


def test_without_a_network_it_says_what_to_bring_and_then_uses_that(archive):
    pinned = sha256(archive)
    Path("brought").mkdir()
    archive.rename("brought/any name")
    error = fetch(archive, pinned, status=1)
    assert archive.as_uri() in error
    assert "-DGPUMEM_DOWNLOADS=FOLDER" in error
    assert fetch(archive, pinned, f"-DGPUMEM_DOWNLOADS={Path('brought').resolve()}") == "the source"


def test_a_build_for_pip_fails_rather_than_leave_a_stand_in_out():
    settings = tomllib.loads((jobs.ROOT / "pyproject.toml").read_text())["tool"]["scikit-build"]
    Path("include").mkdir()
    for header in Path(site.getsitepackages()[0], "nvidia/cu13/include").iterdir():
        if header.name != "cublasLt.h":
            Path("include", header.name).symlink_to(header)
    defines = settings["cmake"]["define"] | {
        "GPUMEM_CUDA_INCLUDE_DIR": Path("include").resolve(),
        "GPUMEM_DOWNLOADS": jobs.BUILD / "downloads",
    }
    flags = [f"-D{name}={value}" for name, value in defines.items()]
    error = jobs.run(["cmake", "-S", jobs.ROOT, "-B", "build", *flags], status=1).stderr
    assert "Cannot build the simulator's libcublasLt: cublasLt.h was not found" in " ".join(
        error.split()
    )


def test_pip_builds_with_the_versions_that_are_tested():
    requires = tomllib.loads((jobs.ROOT / "pyproject.toml").read_text())["build-system"]["requires"]
    pinned = {requirement for requirement in requires if "==" in requirement}
    assert set(re.findall(r"WHEEL (\S+)", DEPENDENCIES)) < pinned
    assert pinned < set((jobs.ROOT / "requirements/test.txt").read_text().split())


def test_every_dependency_has_a_notice():
    names = re.findall(r"gpumem_(?:fetch_source\(|download\(\w+ )(\w+)", DEPENDENCIES)
    notices = (jobs.ROOT / "THIRD_PARTY_NOTICES.md").read_text().lower()
    assert set(re.findall(r"^\| \[(.+?)\]", notices, re.MULTILINE)) == {*names, "libstdc++"}
