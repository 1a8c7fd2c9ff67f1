"""What passes between a session's controller and its workers."""

import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

# The seconds that a worker gets to leave, once the session has given up.
GRACE = 5.0


class Command(NamedTuple):
    """The worker runs `step(state, *arguments)`. With a ticket, it replies with the result."""

    step: Callable[..., object]
    arguments: tuple[object, ...]
    ticket: int | None = None


class Reply(NamedTuple):
    ticket: int
    value: object


class Refusal(NamedTuple):
    """As a reply's value: the question was wrong, and the session goes on."""

    message: str


class Failure(NamedTuple):
    worker: int
    summary: str  # follows "worker N"
    traceback: str = ""
    cause: object = None
    secondary: bool = False  # it is what another worker's failure does to this one


class Pickled(NamedTuple):
    """A value from another process. Whoever uses it unpickles it, and so gets any exception."""

    data: bytes


def unwrap(value: object) -> Any:
    return pickle.loads(value.data) if isinstance(value, Pickled) else value
