"""A two-layer perceptron whose hidden units are divided among a session's workers.

PYTHONPATH=bindings/python python examples/tensor_parallel_mlp.py threads 4
"""

import argparse
from typing import Any

import torch

import commsvc

BATCH, WIDTH, HIDDEN = 16, 64, 768


def forward(x: Any, up: Any, down: Any, out: Any) -> None:
    """Both matrices have a row for each hidden unit. Some of the rows give a term of the result."""
    torch.matmul(torch.nn.functional.gelu(x @ up.T), down, out=out)


def scatter_rows(session: commsvc.Session, matrix: Any) -> commsvc.Ref:
    rows, columns = matrix.shape
    whole = session.empty((rows, columns), worker0_only=True)
    shard = session.empty((rows // session.num_workers, columns))
    session.copy_to_worker0(matrix, whole)
    session.scatter_from_worker0(whole, shard)
    return shard


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("kind", choices=["threads", "processes"])
    parser.add_argument("workers", type=int)
    args = parser.parse_args()
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    devices = [worker % gpus for worker in range(args.workers)] if gpus else None

    torch.manual_seed(0)
    up, down = torch.randn(2, HIDDEN, WIDTH) / WIDTH**0.5
    got, want, right = torch.empty(BATCH, WIDTH), torch.empty(BATCH, WIDTH), True
    with commsvc.Session(args.workers, kind=args.kind, library="torch", devices=devices) as session:
        shards = scatter_rows(session, up), scatter_rows(session, down)
        x, y = session.empty((BATCH, WIDTH)), session.empty((BATCH, WIDTH))
        for batch in torch.randn(3, BATCH, WIDTH):
            session.copy_to_worker0(batch, x)
            session.broadcast_from_worker0(x, x)
            session.call(forward, x, *shards, out=y)
            session.allreduce(y, y)
            session.copy_from_worker0(y, got)

            forward(batch, up, down, want)
            right &= torch.allclose(got, want, rtol=1e-3, atol=1e-3)

    where = "cuda" if gpus else "cpu"
    print(f"{args.workers} {args.kind} on {where}: {'right' if right else 'WRONG'}")
    raise SystemExit(0 if right else 1)


if __name__ == "__main__":
    main()
