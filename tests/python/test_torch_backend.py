"""The torch.distributed backend. The checks are in torch_*.py; each device has one launch."""

import importlib
import re
import traceback
import unittest

from harness import REAL_GPU, ROOT, launch, need
from team import Team

_CHECKS = (
    "collectives",
    "operators_and_types",
    "coalesced_and_functional",
    "messages",
    "objects",
    "subgroups",
    "split_groups",
    "overlap",
    "ddp",
    "fsdp2",
    "errors",
)
_CONTRACT = (
    "ways_to_initialize",
    "made_again_with_one_rank_late",
    "restarted_on_an_old_store",
    "apart_from_the_world",
    "destroyed_with_calls_pending",
    "timeouts",
    "groups",
    "shrunk",
    "message_order",
    "in_order",
    "works",
    "work_that_cxx_holds",
    "shapes_and_types",
    "short_forms",
    "coalesced",
    "sparse",
    "functional_operators",
    "subclasses",
    "compiled",
    "threads",
    "profiled",
    "failure_is_no_result",
)
_CPU_TEAM, _GPU_TEAM = Team(3, "torch"), Team(3, "torch", "real gpu")


def checks(team, device, module, *names):
    """Gives a test case one test for each of the named checks."""

    def test_of(name):
        def test(self, comm):
            import torch_checks

            with torch_checks.default_group(comm, device):
                getattr(importlib.import_module(module), name)(self, device)

        return team.test()(test)

    def decorate(case):
        for name in names:
            setattr(case, f"test_{name}", test_of(name))
        return case

    return decorate


@checks(_CPU_TEAM, "cpu", "torch_checks", *_CHECKS)
@checks(_CPU_TEAM, "cpu", "torch_contract", *_CONTRACT)
class BackendOnCPU(unittest.TestCase):
    @unittest.skipIf(REAL_GPU, "test_contract covers it with PyTorch's own streams")
    @_CPU_TEAM.test("gpu")
    def test_on_fake_streams(self, comm):
        import torch_checks
        import torch_streams

        with torch_streams.on_fake_streams(), torch_checks.default_group(comm, "cpu"):
            for check in torch_streams.CHECKS:
                check(self, "cpu")


@checks(_GPU_TEAM, "cuda", "torch_checks", *_CHECKS, "other_streams", "graphs")
class BackendOnGPU(unittest.TestCase):
    @_GPU_TEAM.test()
    def test_contract(self, comm):
        """Those of the checks that take other code for CUDA tensors. All run, whichever fail."""
        import torch_checks
        import torch_contract
        import torch_streams

        failures = []
        for check in (*torch_streams.CHECKS, *torch_contract.ON_GPU):
            try:
                with torch_checks.default_group(comm, "cuda"):
                    check(self, "cuda")
            except Exception:
                failures.append(traceback.format_exc())
        self.assertFalse(failures, "\n".join(failures))


_LEAVES_FUTURES = """
import torch, torch.distributed as dist, commsvc.torch
dist.init_process_group("commsvc")
dist.irecv(torch.zeros(1), 1 - dist.get_rank()).get_future()
dist.all_reduce(x := torch.ones(1), async_op=True).get_future().wait()
print("sum", x.item())
"""

# Rank 0 waits for the launcher to end it, which only rank 1's exit brings about.
_EXITS_EARLY = """
import signal, sys, torch, torch.distributed as dist, commsvc.torch
dist.init_process_group("commsvc")
if dist.get_rank() == 0:
    signal.pause()
try:
    dist.all_reduce(torch.ones(1), async_op=True).get_future()
    dist.all_gather(list(torch.ones(2, 1)), torch.ones(1), async_op=True)
    sys.exit(3)
finally:
    dist.destroy_process_group()
"""


class BackendPrograms(unittest.TestCase):
    def setUp(self):
        need("torch")

    def test_exit_with_a_future_pending(self):
        job = launch(2, "-c", _LEAVES_FUTURES)
        self.assertEqual((job.returncode, job.stdout), (0, "sum 2.0\n" * 2))

    def test_rank_that_fails_does_not_wait_for_a_busy_peer(self):
        job = launch(2, "-c", _EXITS_EARLY, COMMSVC_TIMEOUT="off")
        self.assertEqual(job.returncode, 3, job.stdout)

    def test_benchmark_agrees_with_gloo(self):
        sizes = ("--layers=1", "--width=8", "--length=4", "--steps=1", "--rounds=1")
        job = launch(2, ROOT / "bench/train_step.py", *sizes)
        self.assertEqual(job.returncode, 0, job.stdout)
        rows = re.findall(r"^(ddp|fsdp2) +(commsvc|gloo)(?: +[\d.]+){4}$", job.stdout, re.M)
        self.assertEqual(len(set(rows)), 4, job.stdout)
