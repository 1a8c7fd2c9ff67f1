"""Two ranks on NCCL, which expect the memory that they free to be free at once."""

import os

import torch
import torch.distributed as dist

torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
dist.init_process_group("nccl", device_id=device)
for _ in range(5):
    dist.barrier()
    before, total = torch.cuda.mem_get_info()
    dist.barrier()
    block = torch.ones(total // 8, dtype=torch.uint8, device=device)
    dist.all_reduce(block)
    assert block[-1].item() == 2
    del block
    torch.cuda.empty_cache()
    dist.barrier()
    after, _ = torch.cuda.mem_get_info()
    assert after > before - total // 24, f"{before} bytes were free, and now {after}"
print(f"rank {dist.get_rank()} has its memory back")
dist.destroy_process_group()
