"""Prepare each Ray worker of a run before anything else runs in it, as its `worker_process_setup_hook`."""

import gc
import os


def set_up() -> None:
    # A worker begins by importing millions of objects, and would search them for garbage again and again.
    gc.set_threshold(50_000, 20, 20)
    # Each of veRL's worker groups has a port number of its own, and needs a meeting file of its own too.
    if "MASTER_PORT" in os.environ and "DIST_INIT_METHOD" in os.environ:
        os.environ["DIST_INIT_METHOD"] += f"-{os.environ['MASTER_PORT']}"
