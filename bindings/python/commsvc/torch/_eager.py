"""Keeps torch.compile out of the backend's code, which it would otherwise trace."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

_F = TypeVar("_F", bound=Callable[..., Any])
_frames = torch._C._dynamo.eval_frame
_SKIP_WITH_CALLEES = _frames._FrameExecStrategy(
    _frames._FrameAction.SKIP, _frames._FrameAction.SKIP
)


def eager(function: _F) -> _F:
    """Like torch.compiler.disable, which takes seconds to import and adds to every call's time."""
    _frames.set_code_exec_strategy(function.__code__, _SKIP_WITH_CALLEES)
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function
