"""Importing torch, transformers and veRL sooner."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def quick_imports() -> Iterator[None]:
    """Imports make millions of objects and no garbage. They are kept out of every later collection too."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
