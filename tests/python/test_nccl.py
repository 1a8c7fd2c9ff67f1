"""PyTorch's and CuPy's own NCCL code, with commsvc in NCCL's place."""

import os
import subprocess
import sys
import tempfile
import unittest

from harness import COMMAND, HERE, PATIENCE, need, uses_gpu


class InNCCLsPlace(unittest.TestCase):
    def check(self, n, script, lines, *arguments):
        with tempfile.TemporaryDirectory() as events:
            job = subprocess.run(
                [COMMAND, "run", "--nccl", "-n", str(n), sys.executable, HERE / script, *arguments],
                env=os.environ | {"TEST_EVENTS": events, "NCCL_DEBUG": "WARN"},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                timeout=2 * PATIENCE,
            )
        self.assertEqual(job.returncode, 0, job.stdout)
        for rank in range(n):
            for line in lines:
                self.assertIn(f"rank {rank}{line}", job.stdout)

    def train(self, n, *arguments):
        need("real gpu", "torch")
        ways = ("ddp", "fsdp2", "tensor_parallel", "pipeline_parallel")
        lines = [f" on nccl: {way} matches" for way in ways]
        self.check(n, "nccl_training.py", [*lines, ": only_on_nccl passed"], *arguments)

    @uses_gpu
    def test_pytorch_trains_with_two_ranks(self):
        self.train(2)

    @uses_gpu
    def test_pytorch_trains_with_four_ranks(self):
        self.train(4, "--eager")

    @uses_gpu
    def test_cupy(self):
        need("real gpu", "cupy")
        for n in (2, 4):
            self.check(n, "nccl_cupy.py", [": CuPy passed"])
