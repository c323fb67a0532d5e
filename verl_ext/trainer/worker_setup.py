"""Prepare each Ray worker of a run before anything else runs in it, as its `worker_process_setup_hook`."""

import os

from verl_ext.startup import collect_rarely


def set_up() -> None:
    collect_rarely()
    # Each of veRL's worker groups has a port number of its own, and needs a meeting file of its own too.
    if "MASTER_PORT" in os.environ and "DIST_INIT_METHOD" in os.environ:
        os.environ["DIST_INIT_METHOD"] += f"-{os.environ['MASTER_PORT']}"
