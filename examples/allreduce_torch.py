"""Averages a tensor over all ranks, again and again, with no synchronisation until the end.

PYTHONPATH=bindings/python build/bin/commsvc run -n 4 python examples/allreduce_torch.py
"""

import torch

import commsvc

STEPS = 10


def main() -> None:
    comm = commsvc.init()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x = torch.zeros(1 << 20, device=device)
    for _ in range(STEPS):
        x += 2 * comm.rank
        comm.allreduce(x, op="avg")  # on PyTorch's current stream, like the line above

    right = bool((x == STEPS * (comm.size - 1)).all())
    comm.check()
    print(
        f"rank {comm.rank} of {comm.size}: {'right' if right else 'WRONG'}, "
        f"{comm.stats().on_gpu} all-reduces on the GPU"
    )
    raise SystemExit(0 if right else 1)


if __name__ == "__main__":
    main()
