"""Recording requests for `usmm replay` and `usmm report`."""

import contextlib
import os
from collections.abc import Iterator

from usmm import _core


def start_trace(path: str | os.PathLike[str]) -> None:
    """Records every request of the process until `stop_trace`, or until it exits."""
    _core.start_trace(os.fsencode(path))


def stop_trace() -> None:
    """Finishes the trace's file."""
    _core.stop_trace()


@contextlib.contextmanager
def trace(path: str | os.PathLike[str]) -> Iterator[None]:
    """Records the requests made during a `with` block."""
    start_trace(path)
    try:
        yield
    finally:
        stop_trace()


@contextlib.contextmanager
def tag(name: str) -> Iterator[None]:
    """Names the blocks that this thread allocates in a `with` block or a decorated function."""
    _core.push_tag(name)
    try:
        yield
    finally:
        _core.pop_tag()
