"""A job for torchrun on several GPUs, which knows nothing of commsvc. It compares each way's losses
with those of one process. It saves a checkpoint in the folder that it is given, or loads the one
that is there. Without a GPU it runs on Gloo."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed._functional_collectives import all_to_all_single_autograd
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import nccl_training as job
from nccl_training import DEVICE, ON_GPU, RANK, SIZE, WIDTH, WORDS

EXPERTS = 8


def sharded_on_a_mesh():
    model = job.new_model()
    mesh = init_device_mesh(DEVICE.type, (SIZE // 2, 2), mesh_dim_names=("data", "tensor"))
    plan = {name: ColwiseParallel() for name in ("q", "k", "v", "up")}
    plan |= {name: RowwiseParallel() for name in ("out", "down")}
    for block in model[1:-1]:
        fully_shard(parallelize_module(block, mesh["tensor"], plan), mesh=mesh["data"])
    return fully_shard(model, mesh=mesh["data"])


def on_rows_of_the_mesh(model):
    def backward(words, targets):
        words, targets = (whole.chunk(SIZE // 2)[RANK // 2] for whole in (words, targets))
        loss = job.loss_of(model(words), targets)
        loss.backward()
        dist.all_reduce(mean := loss.detach() / SIZE)
        return mean

    return job.train(model, backward)


class Mixture(nn.Module):
    """Each word has its expert. If they are `spread`, a rank runs only its own."""

    def __init__(self, spread):
        super().__init__()
        torch.manual_seed(0)
        self.spread = spread
        self.embed, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.experts = nn.Parameter(torch.randn(EXPERTS, WIDTH, WIDTH) / WIDTH**0.5)
        self.to(DEVICE)

    def run_experts(self, x, choices):
        every = torch.einsum("ti,eio->teo", x, self.experts)
        return every[torch.arange(len(x)), choices].tanh()

    def forward(self, words):
        x, choices = self.embed(words.flatten()), words.flatten() % EXPERTS
        if not self.spread:
            return self.head(self.run_experts(x, choices)).unflatten(0, words.shape)
        homes, order = (choices % SIZE).sort()
        sent = homes.bincount(minlength=SIZE)
        dist.all_to_all_single(received := torch.empty_like(sent), sent)
        sent, received, world = sent.tolist(), received.tolist(), dist.group.WORLD
        theirs = choices.new_empty(sum(received))
        dist.all_to_all_single(theirs, choices[order], received, sent)
        x = self.run_experts(all_to_all_single_autograd(x[order], received, sent, world), theirs)
        x = all_to_all_single_autograd(x, sent, received, world)[order.argsort()]
        return self.head(x).unflatten(0, words.shape)


def small_model():
    torch.manual_seed(0)
    layers = nn.Embedding(WORDS, WIDTH), nn.GELU(), nn.Linear(WIDTH, WORDS)
    return nn.Sequential(*layers).to(DEVICE)


def compare(way, losses, alone):
    torch.testing.assert_close(losses, alone, rtol=1e-4, atol=0)
    print(f"rank {RANK}: {way} matches, within {((losses - alone) / alone).abs().max():.0e}")


def main():
    if ON_GPU:
        assert torch.cuda.device_count() == SIZE
        torch.cuda.set_device(DEVICE)
    if os.environ["LOCAL_RANK"] == "0":
        print("this is the first local rank")
    folder, lone_model = Path(sys.argv[1]), job.new_model()
    loading, alone = folder.exists(), job.on_whole_batches(lone_model)
    dist.init_process_group("nccl" if ON_GPU else "gloo")

    compare("ddp", job.ddp(), alone)
    compare("the mesh", on_rows_of_the_mesh(model := sharded_on_a_mesh()), alone)
    if loading:
        model = sharded_on_a_mesh()
        dcp.load(model.state_dict(), checkpoint_id=folder)
        compare("the checkpoint", on_rows_of_the_mesh(model), job.on_whole_batches(lone_model))
    else:
        dcp.save(model.state_dict(), checkpoint_id=folder)
    compare("1f1b", job.pipeline_parallel(), alone)
    losses = job.on_shares_of_batches(nn.parallel.DistributedDataParallel(Mixture(spread=True)))
    compare("the experts", losses, job.on_whole_batches(Mixture(spread=False)))
    if ON_GPU:
        compiled = torch.compile(nn.parallel.DistributedDataParallel(small_model()))
        compare("compile", job.on_shares_of_batches(compiled), job.on_whole_batches(small_model()))
        started = [d for d in range(SIZE) if torch._C._cuda_hasPrimaryContext(d)]
        print(f"rank {RANK} has used devices {started}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
