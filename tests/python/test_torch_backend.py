"""The torch.distributed backend. The checks are in torch_checks.py; each device has one launch."""

import re
import unittest

from harness import ROOT, launch, need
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


def checks(team, device, *names):
    """Gives a test case one test for each of the named checks."""

    def test_of(name):
        def test(self, comm):
            import torch_checks

            with torch_checks.default_group(comm, device):
                getattr(torch_checks, name)(self, device)

        return team.test()(test)

    def decorate(case):
        for name in names:
            setattr(case, f"test_{name}", test_of(name))
        return case

    return decorate


@checks(Team(3, "torch"), "cpu", *_CHECKS)
class BackendOnCPU(unittest.TestCase):
    pass


@checks(Team(3, "torch", "real gpu"), "cuda", *_CHECKS, "other_streams", "graphs")
class BackendOnGPU(unittest.TestCase):
    pass


_LEAVES_FUTURES = """
import torch, torch.distributed as dist, commsvc.torch
dist.init_process_group("commsvc")
dist.irecv(torch.zeros(1), 1 - dist.get_rank()).get_future()
dist.all_reduce(x := torch.ones(1), async_op=True).get_future().wait()
print("sum", x.item())
"""


class BackendPrograms(unittest.TestCase):
    def setUp(self):
        need("torch")

    def test_exit_with_a_future_pending(self):
        job = launch(2, "-c", _LEAVES_FUTURES)
        self.assertEqual((job.returncode, job.stdout), (0, "sum 2.0\n" * 2))

    def test_benchmark_agrees_with_gloo(self):
        sizes = ("--layers=1", "--width=8", "--length=4", "--steps=1", "--rounds=1")
        job = launch(2, ROOT / "bench/train_step.py", *sizes)
        self.assertEqual(job.returncode, 0, job.stdout)
        rows = re.findall(r"^(ddp|fsdp2) +(commsvc|gloo)(?: +[\d.]+){4}$", job.stdout, re.M)
        self.assertEqual(len(set(rows)), 4, job.stdout)
