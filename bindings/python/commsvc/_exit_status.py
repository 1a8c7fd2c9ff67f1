"""Tells an exit handler whether the process is ending in failure.

Python keeps an uncaught exception for such handlers, but not the status of a SystemExit. From 3.12
on, sys.monitoring shows that exception as it leaves the main thread's outermost frame.
"""

import functools
import sys
import threading

_UNRESERVED_TOOLS = (4, 3)
_exiting_with_failure = False


def is_failure(error: BaseException | None) -> bool:
    return error.code not in (None, 0) if isinstance(error, SystemExit) else error is not None


def has_failed() -> bool:
    # An interactive session goes on after an exception.
    return _exiting_with_failure or (hasattr(sys, "last_value") and not hasattr(sys, "ps1"))


@functools.cache
def watch() -> None:
    if sys.version_info >= (3, 12):
        monitoring = sys.monitoring
        for tool in _UNRESERVED_TOOLS:
            if monitoring.get_tool(tool) is None:
                monitoring.use_tool_id(tool, "commsvc")
                monitoring.register_callback(tool, monitoring.events.PY_UNWIND, _note_unwinding)
                monitoring.set_events(tool, monitoring.events.PY_UNWIND)
                return


def _note_unwinding(code: object, offset: int, error: BaseException) -> None:
    global _exiting_with_failure
    outermost = isinstance(error, SystemExit) and sys._getframe(1).f_back is None
    if outermost and threading.current_thread() is threading.main_thread():
        _exiting_with_failure = is_failure(error)
