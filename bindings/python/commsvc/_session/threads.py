"""Workers that are threads of the controller's process, each with an endpoint."""

import importlib
import queue
import threading
import time
from collections.abc import Iterable

from .._comm import Communicator
from .._join import join
from . import steps
from .protocol import Command, Failure, Reply
from .worker import State


class Threads:
    def __init__(self, plan: steps.Plan) -> None:
        self.events: queue.SimpleQueue[Reply | Failure] = queue.SimpleQueue()
        self._plan = plan
        self._states = [State(number, self.events.put) for number in range(plan.num_workers)]
        self._threads: list[threading.Thread] = []

    def start(self) -> None:
        # A worker could otherwise meet the module while another is half way through importing it.
        if self._plan.library != "numpy":
            importlib.import_module(self._plan.library)
        for state in self._states:
            name = f"commsvc worker {state.number}"
            thread = threading.Thread(target=state.serve, name=name, daemon=True)
            thread.start()
            self._threads.append(thread)

    def connect(self) -> Communicator:
        """Gives the workers their ranks, and returns the controller's end of its link."""
        plan = self._plan
        with join(plan.name, 0, 1, timeout=plan.timeout) as parent:
            endpoints = parent.create_endpoints(plan.num_workers)
            for state, endpoint in zip(self._states, endpoints, strict=True):
                state.own(endpoint)
            link = parent.create_endpoints(2)
        ours, theirs = link[steps.CONTROLLER], self._states[0].own(link[steps.WORKER0])
        self.post(Command(steps.take_endpoint, (plan, endpoints, theirs)), range(plan.num_workers))
        return ours

    def post(self, command: Command, workers: Iterable[int]) -> None:
        for number in workers:
            self._states[number].inbox.put(command)

    def stop(self) -> None:
        for state in self._states:
            state.inbox.put(None)

    def halt(self) -> None:
        for state in self._states:
            state.halt()
        self.stop()

    def wait(self, limit: float | None) -> None:
        """Nothing can end a thread, so after `limit` one is left to finish its function."""
        start = time.monotonic()
        for thread in self._threads:
            thread.join(None if limit is None else max(0, start + limit - time.monotonic()))
