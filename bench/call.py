"""Times a warm all-reduce call from Python, on a CUDA stream.

commsvc run -n 2 python bench/call.py
"""

import statistics
import time

import torch

import commsvc

CALLS = 100  # too few to fill the stream's queue


def main() -> None:
    torch.cuda.init()
    comm = commsvc.init()
    for size in (4 << 10, 1 << 20):
        x, y = (torch.full((size // 4,), comm.rank + 1.0, device="cuda") for _ in range(2))
        times = []
        for _ in range(7):
            start = time.perf_counter()
            for _ in range(CALLS):
                comm.allreduce(x, y)
            times.append((time.perf_counter() - start) / CALLS * 1e6)
            comm.synchronize()
        if not bool((y == comm.size * (comm.size + 1) / 2).all()):
            raise SystemExit("WRONG RESULT")
        if comm.rank == 0:
            print(f"result call_from_python {size} {statistics.median(times):.1f}")


if __name__ == "__main__":
    main()
