"""Settings that keep the garbage collector from slowing down imports, and thousands of episodes in play."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


def collect_rarely() -> None:
    """Make the garbage collector wait longer. By default it searches millions of live objects again and again."""
    gc.set_threshold(50_000, 20, 20)


@contextmanager
def quick_imports() -> Iterator[None]:
    """Pause the garbage collector, and exempt what is imported: imports make millions of objects and no garbage."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
