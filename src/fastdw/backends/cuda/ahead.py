"""Compiles a layer's backward kernels on other threads, while the forward pass goes on.

Nothing depends on a task. Whoever needs its kernels plans them too, and waits for any that are
being compiled, so a task that fails is simply repeated where its error can be raised.
"""

import threading
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress

THREADS = 4  # A backward kernel takes about twice as long as the forward one that starts it.

_pool = futures.ThreadPoolExecutor(THREADS, "fastdw-compile")
_pending: set[futures.Future[object]] = set()

# A pool finishes its whole queue before Python exits, even after an error or Ctrl-C. It does so
# before `atexit` runs, so only this hook comes in time to drop what has not started.
_exiting = threading.Event()
with suppress(AttributeError, RuntimeError):
    threading._register_atexit(_exiting.set)  # type: ignore[attr-defined]


def start(task: Callable[[], object]) -> None:
    """The task may plan and load launches, but must not run them."""
    with suppress(RuntimeError):  # The interpreter is shutting down, or has no thread to spare.
        future = _pool.submit(lambda: _exiting.is_set() or task())
        _pending.add(future)
        future.add_done_callback(_pending.discard)


def wait() -> None:
    """Planning holds Python's lock, which would disturb whatever is timed beside it."""
    futures.wait(_pending.copy())
