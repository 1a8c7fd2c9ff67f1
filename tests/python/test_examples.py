"""The examples. Each uses the GPU if PyTorch has one."""

import unittest

from harness import REAL_GPU, ROOT, launch, launch_apart, need, uses_gpu

DEVICE = "cuda" if REAL_GPU else "cpu"


class Examples(unittest.TestCase):
    def setUp(self):
        need("torch")

    @uses_gpu
    def test_allreduce(self):
        job = launch(2, ROOT / "examples/allreduce_torch.py")
        for rank in range(2):
            line = f"rank {rank} of 2: right, {10 if REAL_GPU else 0} all-reduces on the GPU"
            self.assertIn(line, job.stdout)

    @uses_gpu
    def test_push_weights(self):
        script = ROOT / "examples/push_weights.py"
        job = launch_apart([script, "server"], [script, "trainer"])
        self.assertEqual(job.returncode, 0, job.stdout)
        for step in (10, 20, 30):
            self.assertIn(f"server on {DEVICE}: the weights of step {step} are right", job.stdout)

    @uses_gpu
    def test_tensor_parallel_mlp(self):
        for kind, workers in (("threads", "4"), ("processes", "2")):
            job = launch_apart([ROOT / "examples/tensor_parallel_mlp.py", kind, workers])
            self.assertEqual(job.returncode, 0, job.stdout)
            self.assertIn(f"{workers} {kind} on {DEVICE}: right", job.stdout)
