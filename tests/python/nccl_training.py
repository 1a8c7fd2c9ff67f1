"""A PyTorch job that knows nothing of commsvc. It trains one transformer in four parallel ways, and
compares each step's loss with that of one process. Without a GPU it runs on Gloo."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
ON_GPU = torch.cuda.is_available()
DEVICE = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if ON_GPU else "cpu")
WORDS, WIDTH, HEAD, BLOCKS, LENGTH, BATCH, STEPS = 50, 128, 32, 8, 80, 8, 5


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        normal = self.norm1(x)
        q, k, v = (
            f(normal).unflatten(-1, (-1, HEAD)).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        future = torch.full((LENGTH, LENGTH), -torch.inf, device=x.device).triu(1)
        attended = (q @ k.mT / HEAD**0.5 + future).softmax(-1) @ v
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(nn.functional.gelu(self.up(self.norm2(x))))


def new_model():
    torch.manual_seed(0)
    blocks = [Block() for _ in range(BLOCKS)]
    return nn.Sequential(nn.Embedding(WORDS, WIDTH), *blocks, nn.Linear(WIDTH, WORDS)).to(DEVICE)


def loss_of(logits, targets):
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def train(model, backward):
    """`backward` leaves a batch's gradients in the model, and returns its loss."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5, foreach=False)
    generator, losses = torch.Generator().manual_seed(1), []
    for _ in range(STEPS):
        words = torch.randint(WORDS, (BATCH, LENGTH), generator=generator).to(DEVICE)
        optimizer.zero_grad()
        losses.append(backward(words, (3 * words + 1) % WORDS))
        optimizer.step()
    return torch.stack(losses).cpu()


def on_whole_batches(model):
    def backward(words, targets):
        loss = loss_of(model(words), targets)
        loss.backward()
        return loss.detach()

    return train(model, backward)


def on_shares_of_batches(model):
    def backward(words, targets):
        loss = loss_of(model(words.chunk(SIZE)[RANK]), targets.chunk(SIZE)[RANK])
        loss.backward()
        mean = loss.detach() / SIZE
        dist.all_reduce(mean)
        return mean

    return train(model, backward)


def ddp():
    model = new_model()
    # DDP must copy rank 0's weights over these.
    with torch.no_grad():
        model[0].weight += RANK
    return on_shares_of_batches(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1))


def fsdp2():
    model, mesh = new_model(), init_device_mesh(DEVICE.type, (SIZE,))
    for module in (*model[1:-1], model):
        fully_shard(module, mesh=mesh)
    return on_shares_of_batches(model)


def tensor_parallel():
    model, mesh = new_model(), init_device_mesh(DEVICE.type, (SIZE,))
    for block in model[1:-1]:
        plan = {name: ColwiseParallel() for name in ("q", "k", "v", "up")}
        parallelize_module(
            block, mesh, plan | {"out": RowwiseParallel(), "down": RowwiseParallel()}
        )
    return on_whole_batches(model)


def pipeline_parallel():
    cuts = [0, *(1 + BLOCKS * stage // SIZE for stage in range(1, SIZE)), None]
    model = new_model()[cuts[RANK] : cuts[RANK + 1]]
    schedule = Schedule1F1B(PipelineStage(model, RANK, SIZE, DEVICE), BLOCKS, loss_fn=loss_of)

    def backward(words, targets):
        losses, mean = [], torch.zeros((), device=DEVICE)
        if RANK == SIZE - 1:
            schedule.step(target=targets, losses=losses)
            mean = torch.stack(losses).mean().detach()
        else:
            schedule.step(*([words] if RANK == 0 else []))
        dist.broadcast(mean, SIZE - 1)
        return mean

    return train(model, backward)


def full(value, length=3):
    return torch.full((length,), float(value), device=DEVICE)


def expect(got, want):
    assert got.tolist() == want.tolist(), (got, want)


def other_collectives():
    objects = [None] * SIZE
    dist.all_gather_object(objects, "x" * RANK)
    assert objects == ["x" * rank for rank in range(SIZE)], objects

    ranks = torch.arange(SIZE, device=DEVICE, dtype=torch.float32)
    dist.all_to_all_single(got := full(-1, SIZE), 10 * RANK + ranks)
    expect(got, 10 * ranks + RANK)
    got = full(-1, RANK * SIZE)
    dist.all_to_all_single(got, full(RANK, sum(range(SIZE))), [RANK] * SIZE, list(range(SIZE)))
    expect(got, ranks.repeat_interleave(RANK))

    pieces = [full(-1, 1) for _ in range(SIZE)]
    dist.gather(full(RANK, 1), pieces if RANK == 1 else None, dst=1)
    dist.scatter(got := full(-1, 1), pieces if RANK == 1 else None, src=1)
    expect(got, full(RANK, 1))

    if RANK % 2:
        dist.recv(got := full(-1), RANK - 1)
        expect(got, full(RANK - 1))
    else:
        dist.send(full(RANK), RANK + 1)
    dist.barrier()


def subgroups():
    for members in (range(0, SIZE, 2), range(SIZE // 4, SIZE)):
        options = dist.ProcessGroupNCCL.Options() if ON_GPU else None
        if ON_GPU:
            options.config.blocking = 0
        group = dist.new_group(list(members), pg_options=options)
        if RANK in members:
            dist.all_reduce(got := full(RANK + 1), group=group)
            expect(got, full(sum(members) + len(members)))


def forked_loader():
    loader = torch.utils.data.DataLoader(range(8), 4, num_workers=1, multiprocessing_context="fork")
    for batch, first in zip(loader, (0, 4), strict=True):
        dist.all_reduce(got := batch.to(DEVICE))
        expect(got, SIZE * torch.arange(first, first + 4))


def only_on_nccl():
    for factor in (0.5, full(0.5, 1)):
        dist.all_reduce(got := full(4), dist._make_nccl_premul_sum(factor))
        expect(got, full(2 * SIZE))

    # Uneven, so PyTorch makes it a group of broadcasts.
    pieces = [full(-1, rank + 1) for rank in range(SIZE)]
    dist.all_gather(pieces, full(RANK, RANK + 1))
    expect(torch.cat(pieces), torch.cat([full(rank, rank + 1) for rank in range(SIZE)]))

    # PyTorch puts these on two streams, and relies on NCCL for their order.
    got = full(1, 1 << 22)
    work = dist.all_reduce(got, async_op=True)
    dist.all_reduce(got)
    work.wait()
    expect(got.unique(), full(SIZE**2, 1))

    graph, got, factor = torch.cuda.CUDAGraph(), full(1), full(0, 1)
    scaled = dist._make_nccl_premul_sum(factor)
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        work = dist.all_reduce(got, async_op=True)
        dist.all_reduce(got, scaled)
        work.wait()
    for value in (1, 2, 3):
        factor.fill_(value)
        graph.replay()
    expect(got, full(6 * SIZE**6))


def main():
    if ON_GPU:
        torch.cuda.set_device(DEVICE)
    torch.set_num_threads(1)
    alone = on_whole_batches(new_model())
    assert alone[-1] < 0.8 * alone[0], f"the model does not learn: {alone}"

    # With a device, PyTorch makes its communicator at once, and subgroups by splitting it.
    eager = {"device_id": DEVICE} if ON_GPU and "--eager" in sys.argv else {}
    dist.init_process_group("nccl" if ON_GPU else "gloo", **eager)
    for way in (ddp, fsdp2, tensor_parallel, pipeline_parallel):
        losses = way()
        torch.testing.assert_close(losses, alone, rtol=1e-4, atol=0)
        gap = ((losses - alone) / alone).abs().max()
        print(f"rank {RANK} on {dist.get_backend()}: {way.__name__} matches, within {gap:.0e}")
    for check in (other_collectives, subgroups, forked_loader, *[only_on_nccl] * ON_GPU):
        check()
        print(f"rank {RANK}: {check.__name__} passed")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
