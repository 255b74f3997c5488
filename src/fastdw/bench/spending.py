"""Where a run's own wall time goes."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

COMPILING, FIRST_CALLS, CAPTURING = "compiling", "first calls", "capturing graphs"
TIMING, NAMING = "timing", "naming kernels"

seconds: dict[str, float] = defaultdict(float)


@contextmanager
def on(activity: str) -> Iterator[None]:
    start = monotonic()
    try:
        yield
    finally:
        seconds[activity] += monotonic() - start
