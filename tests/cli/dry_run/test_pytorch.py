"""Dry runs of PyTorch jobs."""

import sys
from pathlib import Path

import pytest
from support import jobs
from support.jobs import GPUMEM, MIB


def dry_run(command, *flags, **options):
    words = [GPUMEM, "simulate", "--gpu", "T4", *flags, "--", *command]
    return jobs.run(words, **options).with_answer_apart()


def test_eight_ranks_get_eight_gpus_and_one_answer():
    Path("last.pt").write_text("precious")
    _, script = jobs.python("""
        import os, torch, torch.distributed as distributed
        import gpumem

        rank = int(os.environ["LOCAL_RANK"])
        torch.cuda.set_device(rank)
        distributed.init_process_group("nccl")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1024, 1024).cuda())
        batch = torch.empty(1024 * (64 if rank == 5 else 1), 1024, device="cuda")
        for step in range(100):
            model(batch).sum().backward()
            if step == 3 and rank == 0:
                torch.save(model.state_dict(), "last.pt")
            distributed.barrier()
            if step == 4:
                assert len(torch.load("last.pt", map_location="cpu")) == 2
            gpumem.step()
        """)
    launcher = "-m torch.distributed.run --nproc-per-node 8"
    launcher += " --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    env = {"PYTHONPATH": str(jobs.ROOT / "python"), "GPUMEM_STEP": "manual"}
    job = dry_run([sys.executable, *launcher.split(), script], env=env)

    assert len(job.events("summary")) == 8
    assert (job.fit["fits"], job.fit["device"], job.fit["rank"]) == (True, 5, 5)
    assert job.fit["needed_bytes"] > (512 + 2 * 256) * MIB
    assert "Not seen: evaluation, the steps after step 10" in job.answer
    assert "tensors: set-up 2" in job.answer
    assert Path("last.pt").read_text() == "precious"


def test_the_stock_allocators_run_on_another_card_stops_too():
    command = jobs.python("""
        import itertools, torch

        model = torch.nn.Linear(4096, 4096, device="cuda")
        optimizer = torch.optim.AdamW(model.parameters())
        heads = torch.empty(1, 8, 512, 64, device="cuda", dtype=torch.bfloat16)
        torch.nn.functional.scaled_dot_product_attention(heads, heads, heads)  # By cuDNN, here.
        for step in itertools.count(1):
            model(torch.empty(8, 4096, device="cuda")).sum().backward()
            optimizer.step()
            print(step)
        """)
    job = dry_run(command, "--gpu", "H100", "--max-steps", "3", env={"GPUMEM_MODE": "off"})
    assert "not modelled" not in job.stderr
    assert job.stdout.split() == ["1", "2", "3"]
    assert (job.fit["fits"], job.fit["stopped_by"], job.fit["steps"]) == (True, "max_steps", 3)
    assert job.fit["needed_bytes"] >= (512 + 4 * 64) * MIB


@pytest.mark.parametrize(
    ("ending", "reason"),
    [
        ("model(7)", "failed with TypeError"),
        ("while (model(batch) + 1).sum().item() < 1: pass", "waiting for a computed value"),
    ],
)
def test_a_handled_failure_is_not_blamed_for_a_later_ending(ending, reason):
    command = jobs.python(f"""
        import torch

        model, batch = torch.nn.Linear(8, 8, device="cuda"), torch.empty(8, device="cuda")
        try:
            torch.empty(1 << 40, device="cuda")
        except torch.OutOfMemoryError:
            pass
        {ending}
        """)
    job = dry_run(["sh", "-c", '"$@"; true', "sh", *command])
    assert job.fit["fits"] is None
    assert reason in job.fit["verdict"]
