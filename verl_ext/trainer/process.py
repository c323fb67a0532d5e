"""The command starts a run in this process: `python -m verl_ext.trainer.process STAGE CONFIG_FILE EVENTS_FD`."""

import contextlib
import os
import signal
import sys
import threading
import traceback
from typing import Any

from omegaconf import DictConfig, OmegaConf

from envs.core.errors import UserError
from verl_ext.runs.events import Events
from verl_ext.startup import quick_imports
from verl_ext.trainer.stopping import Stopped


def _end_with_the_command() -> None:
    """Kill the run when the command's end of stdin closes. Nothing else would, if the command is killed outright."""
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)


def main(stage: Any, config_file: str, events_fd: str) -> int:
    threading.Thread(target=_end_with_the_command, daemon=True).start()
    events = Events(int(events_fd), rank=int(os.environ.get("RANK", "0")))
    config = OmegaConf.load(config_file)
    assert isinstance(config, DictConfig)
    try:
        with quick_imports():
            from verl_ext.trainer import preflight

            if stage == "sft":
                from verl_ext.trainer.sft import run
            else:
                from verl_ext.trainer.rl import run
        for warning in preflight.check(config, stage):
            events.send("warning", text=warning)
        run(config, events)
    except Stopped:
        events.send("stopped")
    except UserError as error:
        events.send("refused", problems=error.problems)
        return 2
    except Exception as error:
        with contextlib.suppress(OSError):  # The log's disk may be full.
            traceback.print_exc()
        cause = getattr(error, "cause", None) or error  # Ray wraps what a worker raised.
        events.send("failed", cause=f"{type(cause).__name__}: {cause}")
        return 1
    return 0


if __name__ == "__main__":
    status = main(*sys.argv[1:])
    with contextlib.suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)  # Threads of TransferQueue's client would keep the interpreter from ending.
