"""Plain CUDA programs, with stream work held back and every access checked."""

import subprocess

import pytest
from support import schema
from support.jobs import BUILD, LIBRARY, MIB, PROGRAMS, simulate

DRIVER = BUILD / "lib" / "gpumem-sim" / "libcuda.so.1"
ALLOCATIONS = ("cuMemAlloc", "cuMemAllocPitch", "cuMemAllocAsync", "cuMemAllocFromPoolAsync")
# These ask for what the arena must leave to the driver.
PARTLY_FORWARDED = (
    "too_much_is_refused",
    "invalid_calls_get_the_drivers_errors",
    "stream_ordered_calls_take_nothing_and_refuse_strangers",
    "a_captured_block_gets_idle_memory",
    "a_captured_block_belongs_to_its_graph",
    "a_created_pool_keeps_its_own_rules",
    "a_created_pool_gets_idle_memory",
    "a_pool_takes_memory_where_it_lies",
    "plain_copies_leave_a_created_pool",
    "a_thread_with_no_context_allocates_only_on_a_stream",
    "an_unused_device_gets_no_context",
    "only_stream_ordered_blocks_outlive_their_context",
    "forks_come_at_any_time",
    "managed_and_pinned_memory_pass_through",
    "host_pools_and_pages_pass_through",
)


def scenarios(*programs):
    for program in programs:
        listing = subprocess.run(
            [PROGRAMS / program],
            env={"LD_LIBRARY_PATH": DRIVER.parent},
            capture_output=True,
            text=True,
            check=True,
        )
        yield from ((program, name) for name in listing.stdout.split())


SCENARIOS = list(scenarios("runtime_scenarios", "runtime_scenarios_per_thread", "driver_scenarios"))


def run_scenario(program, name, *flags, **options):
    flags = ["--strict", "--gpus", "2", *flags]
    return simulate([PROGRAMS / program, name], memory="2GiB", flags=flags, **options)


def forwarded(job):
    return sum(job.stats["calls"].get(call, 0) for call in ALLOCATIONS)


@pytest.mark.parametrize(("program", "name"), SCENARIOS)
def test_the_arena_serves_a_program_as_the_driver_does(program, name):
    stock = run_scenario(program, name, "--mode", "off")
    assert forwarded(stock) > 0
    assert stock.report == []

    job = run_scenario(program, name)
    assert job.stats["violations"] == 0
    assert {start["mode"] for start in job.events("start")} == {"replace"}
    assert job.events("summary")[0]["peak_held_bytes"] >= 2 * MIB
    assert forwarded(job) == 0 or name in PARTLY_FORWARDED


@pytest.mark.parametrize(("program", "name"), list(scenarios("hardware_scenarios")))
def test_a_scenario_for_hardware_says_that_the_simulator_lacks_its_call(program, name):
    assert "needs a driver with" in run_scenario(program, name, status=77).stdout


def test_the_default_pool_is_served_even_if_its_access_cannot_be_read():
    job = run_scenario("driver_scenarios", "by_dlsym", env={"GPUSIM_FAIL": "cuMemPoolGetAccess:1"})
    assert forwarded(job) == 0


def test_a_row_too_wide_to_copy_is_refused_though_it_would_fit():
    program = [PROGRAMS / "driver_scenarios", "invalid_calls_get_the_drivers_errors"]
    assert simulate(program, memory="8GiB").stats["calls"]["cuMemAllocPitch"] == 2


def test_fences_do_not_retain_the_primary_context():
    """A release of ours could turn out to be its last."""
    calls = run_scenario("driver_scenarios", "no_thread_spoils_a_capture").stats["calls"]
    assert calls["cuCtxRecordEvent"] > 2
    assert calls["cuDevicePrimaryCtxRelease"] == 1


def test_observe_mode_counts_and_forwards():
    job = run_scenario("runtime_scenarios", "blocks_keep_their_bytes", "--mode", "observe")
    assert job.events("start")[0]["mode"] == "observe"
    assert job.stats["calls"]["cuMemAlloc"] == 5
    assert job.stats["calls"]["cuMemCreate"] == 0
    assert job.events("summary")[0]["peak_live_bytes"] == 1 + 700 + 3 * MIB + 5 + 40 * MIB + 513


def test_trimming_the_default_pool_releases_idle_pages():
    job = run_scenario("runtime_scenarios", "default_pool_is_served_and_trimmed")
    assert job.stats["devices"][0] == {"peak_bytes": 64 * MIB, "last_bytes": 2 * MIB}


def test_a_forked_child_writes_no_summary_of_its_own():
    assert len(run_scenario("runtime_scenarios", "a_forked_child_exits_cleanly").report) == 2


def test_frees_after_the_drivers_shutdown_get_its_answer():
    arguments = ("driver_scenarios", "blocks_are_freed_at_exit")
    for mode in ("off", "replace"):
        job = run_scenario(*arguments, "--mode", mode, env={"GPUSIM_SHUT_DOWN": "1"})
        assert job.stdout == "4 4 4 4 "


def test_a_pool_counts_towards_the_limit_of_its_own_device():
    arguments = ("driver_scenarios", "a_pool_takes_memory_where_it_lies")
    run_scenario(*arguments, env={"GPUMEM_LIMIT": "210MiB"})
    job = run_scenario(*arguments, env={"GPUMEM_LIMIT": "190MiB"}, status=1)
    assert [failure["device"] for failure in job.events("oom")] == [1]


@pytest.mark.parametrize(
    "name", ["managed_and_pinned_memory_pass_through", "host_pools_and_pages_pass_through"]
)
def test_managed_and_pinned_memory_are_counted_outside_the_limit(name):
    job = run_scenario("driver_scenarios", name, env={"GPUMEM_LIMIT": "256MiB"})
    assert "also has 300 MiB of managed memory" in job.stderr
    assert "also has 7 MiB of pinned host memory" in job.stderr
    (failure,) = schema.validated(job.events("oom"))
    assert (failure["managed_bytes"], failure["pinned_bytes"]) == (300 * MIB, 7 * MIB)


def test_only_synchronous_copies_and_those_between_strangers_become_peer_copies():
    def peer_copies(name):
        calls = run_scenario("driver_scenarios", name).stats["calls"]
        return sum(count for call, count in calls.items() if "Memcpy" in call and "Peer" in call)

    assert peer_copies("plain_copies_cross_devices") == 2 * 2 * 9
    assert peer_copies("a_peer_copies_plainly") == 2 * 5
    assert peer_copies("a_copy_between_devices_is_captured") == 0


def test_a_platform_that_refuses_rdma_gets_pages_without_it():
    env = {"GPUSIM_REFUSE_RDMA": "1", "GPUMEM_STRICT": "1"}
    assert forwarded(run_scenario("driver_scenarios", "by_dlsym", env=env)) == 0
    job = run_scenario("driver_scenarios", "network_cards_can_reach_a_block", env=env, status=1)
    assert "IS_GPU_DIRECT_RDMA_CAPABLE" in job.stderr


REFUSALS = [
    ({"GPUSIM_NO_VMM": "1"}, "no virtual memory management"),
    ({"GPUSIM_FAIL": "cuMemAddressReserve:2"}, "cuMemAddressReserve gave CUDA_ERROR_OUT_OF_MEMORY"),
    ({"GPUSIM_FAIL": "cuMemCreate:2"}, "cuMemCreate gave CUDA_ERROR_OUT_OF_MEMORY"),
    ({"GPUSIM_FAIL": "cuMemMap:801"}, "cuMemMap gave CUDA_ERROR_NOT_SUPPORTED"),
    ({"GPUSIM_FAIL": "cuMemSetAccess:801"}, "cuMemSetAccess gave CUDA_ERROR_NOT_SUPPORTED"),
    ({"GPUSIM_FAIL": "cuCtxRecordEvent:801"}, "cuCtxRecordEvent gave CUDA_ERROR_NOT_SUPPORTED"),
    ({"GPUSIM_FAIL": "cuDriverGetVersion:999"}, "cuDriverGetVersion gave CUDA_ERROR_UNKNOWN"),
    ({"GPUSIM_FAIL": "cuDeviceGetAttribute:999"}, "cuDeviceGetAttribute gave CUDA_ERROR_UNKNOWN"),
    ({"GPUSIM_DRIVER_VERSION": "12020"}, "the driver is for CUDA 12.2, and 12.5 is needed"),
]


@pytest.mark.parametrize(("platform", "reason"), REFUSALS)
def test_a_platform_that_refuses_gets_its_own_allocator_and_one_line(platform, reason):
    job = run_scenario("driver_scenarios", "by_dlsym", env=platform)
    assert forwarded(job) == 4
    assert job.events("start")[0]["mode"] == "observe"
    (line,) = [line for line in job.stderr.splitlines() if "cannot hold the arena" in line]
    assert reason in line


def test_strict_mode_stops_rather_than_fall_back():
    env = {"GPUSIM_NO_VMM": "1", "GPUMEM_STRICT": "1"}
    job = run_scenario("driver_scenarios", "by_dlsym", env=env, status=2)
    assert "stopping, since GPUMEM_STRICT is set" in job.stderr


@pytest.mark.parametrize("program", ["real_runtime_static", "real_runtime_shared"])
@pytest.mark.parametrize(("mode", "owner"), [("replace", "libgpumem.so"), ("off", "libcuda.so.1")])
def test_nvidias_real_runtime_is_handed_our_functions(program, mode, owner):
    # Only the driver is stood in for.
    command = ["env", f"LD_PRELOAD={LIBRARY}:{DRIVER}", PROGRAMS / program]
    job = simulate(command, flags=["--mode", mode])
    held = {tuple(line.split()) for line in job.stdout.splitlines()}

    on_streams = ["cuMemAllocAsync", "cuMemAllocFromPoolAsync", "cuMemFreeAsync"]
    on_streams += ["cuStreamBeginCapture_v2", "cuStreamEndCapture"]
    on_streams += ["cuMemcpyAsync", "cuMemcpyDtoDAsync_v2", "cuMemcpy2DAsync_v2"]
    on_streams += ["cuMemcpy3DAsync_v2", "cuStreamWaitEvent", "cuGraphUpload", "cuGraphLaunch"]
    copies = ["cuMemcpy", "cuMemcpyDtoD_v2", "cuMemcpy2DUnaligned_v2", "cuMemcpy3D_v2"]
    hooked = [*on_streams, *(name + "_ptsz" for name in on_streams)]
    hooked += [*copies, *(name + "_ptds" for name in copies)]
    hooked += ["cuPointerGetAttribute", "cuPointerGetAttributes", "cuMemGetAddressRange_v2"]
    hooked += ["cuMemPoolCreate", "cuMemPoolGetAttribute", "cuMemPoolSetAttribute"]
    hooked += ["cuMemAllocManaged", "cuMemHostAlloc", "cuMemFreeHost", "cuMemHostRegister_v2"]
    hooked += ["cuArray3DCreate_v2", "cuMipmappedArrayCreate", "cuCtxSetLimit"]
    hooked += ["cuMemAlloc_v2", "cuMemAllocPitch_v2", "cuMemFree_v2", "cuMemGetInfo_v2"]
    hooked += ["cuDevicePrimaryCtxReset", "cuCtxEnablePeerAccess", "cuStreamDestroy_v2"]
    assert {entry for entry in held if entry[0] in hooked} == {(name, owner) for name in hooked}
    assert ("cuLaunchKernel", "libcuda.so.1") in held
