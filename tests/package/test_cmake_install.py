"""What `cmake --install` gives."""

import shutil
from pathlib import Path

import pytest
from package import installed
from support import jobs, manual


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """An installation that was then moved."""
    folder = tmp_path_factory.mktemp("cmake")
    installed.cmake_install(folder / "first")
    return (folder / "first").rename(folder / "my prefix")


def test_preloading_by_name_finds_the_examples_leak():
    install, train = installed.documented_lines("CMake")
    prefix = Path("prefix").resolve()
    said = jobs.run(install.replace("/usr/local", str(prefix)).split()).stdout
    assert f"add {prefix}/lib to LD_LIBRARY_PATH" in said
    # The simulated GPU is preloaded too, and must stay so.
    command = manual.in_plain_shell(train.replace("libgpumem.so", "libgpumem.so:$LD_PRELOAD"))
    env = {"LD_LIBRARY_PATH": str(prefix / "lib"), "PATH": manual.PATH}
    job = installed.simulate(prefix, command, env=env)
    installed.assert_found_the_leak(job)


def test_it_holds_the_licences_and_nothing_of_its_dependencies(prefix):
    assert {
        name
        for name in installed.files_in(prefix)
        if not name.startswith(("lib/gpumem-sim/", "lib/cmake/gpumem/"))
    } == {
        "bin/gpumem",
        "include/gpumem.h",
        "lib/libgpumem.so",
        "share/doc/gpumem/LICENSE",
        "share/doc/gpumem/THIRD_PARTY_NOTICES.md",
    }


def test_another_project_finds_the_package(prefix):
    shutil.copytree(installed.CONSUMER, "consumer")
    jobs.run(["cmake", "-S", "consumer", "-B", "build", f"-DCMAKE_PREFIX_PATH={prefix}"])
    jobs.run(["cmake", "--build", "build"])

    def live_bytes(*command):
        return installed.simulate(prefix, command).result["live_bytes"]

    assert live_bytes("build/with_headers") == 3 * jobs.MIB
    assert live_bytes(*manual.in_plain_shell("build/with_headers")) == -1
    # A linked library comes after a preloaded driver, so the program must load this one itself.
    driver_only = ["env", "-u", "LD_PRELOAD", f"LD_LIBRARY_PATH={prefix}/lib/gpumem-sim"]
    assert live_bytes(*driver_only, "build/with_gpumem") == 3 * jobs.MIB


def test_in_a_prefix_that_the_loader_searches_the_name_is_enough():
    namespace = ["unshare", "--map-root-user", "--mount"]
    if jobs.run([*namespace, "true"], status=None).status != 0:
        pytest.skip("needs a mount namespace, to keep ldconfig away from this machine's cache")
    prefix = Path("prefix").resolve()
    Path("etc").mkdir()
    Path("etc/ld.so.conf").write_text(f"{prefix}/lib\n")
    script = """
        mount --bind etc /etc && mount -t tmpfs none /var/cache && "$@" &&
        LD_PRELOAD=libgpumem.so cat /proc/self/maps"""
    job = installed.cmake_install(prefix, wrapper=[*namespace, "sh", "-c", script, "sh"])
    assert "Ran ldconfig" in job.stdout
    assert f"{prefix}/lib/libgpumem.so" in job.stdout.partition("Ran ldconfig")[2]
