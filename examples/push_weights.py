"""A trainer pushes its weights to a server. They are started separately, and may share a GPU.

export PYTHONPATH=bindings/python
python examples/push_weights.py server &
python examples/push_weights.py trainer
"""

import argparse
from collections.abc import Iterator
from typing import Any

import torch

import commsvc

TRAINER, SERVER = 0, 1
STEPS, PUSH_EVERY = 30, 10
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def new_model() -> Any:
    layers = torch.nn.Linear(32, 256), torch.nn.Tanh(), torch.nn.Linear(256, 1)
    return torch.nn.Sequential(*layers).to(DEVICE)


def train() -> Iterator[tuple[int, Any]]:
    """Fits a model, in the same way every time, and yields it every few steps."""
    torch.manual_seed(0)
    model, x = new_model(), torch.randn(128, 32).to(DEVICE)
    for step in range(1, STEPS + 1):
        model.zero_grad()
        (model(x) - x.sum(1, keepdim=True).sin()).square().mean().backward()
        with torch.no_grad():
            for weight in model.parameters():
                weight -= 0.01 * weight.grad
        if step % PUSH_EVERY == 0:
            yield step, model


def share_weights(comm: commsvc.Communicator, model: Any) -> None:
    # On a GPU this returns at once, and the stream orders it with the training or the serving.
    with commsvc.group():
        for weight in model.parameters():
            comm.bcast(weight, root=TRAINER)


def trainer(comm: commsvc.Communicator) -> None:
    for step, model in train():
        comm.send_object({"step": step}, SERVER)
        share_weights(comm, model)
    comm.send_object(None, SERVER)


def server(comm: commsvc.Communicator) -> None:
    model, request = new_model(), torch.ones(1, 32, device=DEVICE)
    alone = train()  # only to check against
    while (news := comm.recv_object(TRAINER)) is not None:
        share_weights(comm, model)
        answer = model(request)
        right = torch.allclose(answer, next(alone)[1](request), rtol=1e-5, atol=1e-6)
        comm.check()
        if not right:
            raise SystemExit(f"server: the weights of step {news['step']} are WRONG")
        print(f"server on {DEVICE}: the weights of step {news['step']} are right")


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("role", choices=["trainer", "server"])
    rank, work = (TRAINER, trainer) if parser.parse_args().role == "trainer" else (SERVER, server)
    with commsvc.join("push_weights", rank, 2) as comm:
        work(comm)


if __name__ == "__main__":
    main()
