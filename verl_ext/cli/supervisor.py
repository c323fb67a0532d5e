"""Start and watch a run's processes. Their output goes to train.log, and none of them outlives the command."""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil

from envs.core.errors import RunFailed, UserError
from verl_ext.runs.run_folder import LOG

_POLL_SECONDS = 0.1


class RunStopped(Exception):
    """A run ended early because of SIGTERM."""


def supervise(
    stage: str, config_file: Path, environments: Sequence[dict[str, str]], folder: Path, show: Callable[[Any], None]
) -> None:
    events_out, events_in = os.pipe()
    command = [sys.executable, "-m", "verl_ext.trainer.process", stage, str(config_file), str(events_in)]
    processes: list[subprocess.Popen[bytes]] = []
    stopped, usual = False, signal.getsignal(signal.SIGTERM)

    def pass_on(*_: Any) -> None:
        show({"kind": "note", "text": "SIGTERM: saving and stopping. Ctrl-C stops at once."})
        for process in processes:
            process.terminate()

    try:
        with (folder / LOG).open("ab") as log:
            for environment in environments:
                # A session of its own marks everything that it starts, and keeps Ctrl-C for this process to handle.
                process = subprocess.Popen(
                    command,
                    env=environment,
                    cwd=folder,
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    pass_fds=[events_in],
                    start_new_session=True,
                )
                processes.append(process)
        for event in _events(events_out, processes):
            if event["kind"] == "refused":
                raise UserError(*event["problems"])
            if event["kind"] == "failed":
                raise RunFailed(f"{event['cause'].strip()[-1500:]}\nThe whole story is in {folder / LOG}")
            if event["kind"] == "ready":  # Until now there was nothing to save.
                signal.signal(signal.SIGTERM, pass_on)
            stopped |= event["kind"] == "stopped"
            show(event)
        if status := next(filter(None, (process.poll() for process in processes)), 0):
            how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"ended with status {status}"
            hint = ", as happens when memory runs out" if status == -signal.SIGKILL else ""
            raise RunFailed(f"The run {how}{hint}. See {folder / LOG}")
        if stopped:
            raise RunStopped
    finally:
        signal.signal(signal.SIGTERM, usual)
        _end_sessions(processes)
        os.close(events_out)
        os.close(events_in)


def _events(pipe: int, processes: Sequence[subprocess.Popen[bytes]]) -> Iterator[dict[str, Any]]:
    """Yield the events that the processes send, until all have ended or one has failed."""
    unread = b""
    while True:
        statuses = [process.poll() for process in processes]
        over = any(statuses) or None not in statuses
        if select.select([pipe], [], [], 0 if over else _POLL_SECONDS)[0]:
            *lines, unread = (unread + os.read(pipe, 1 << 16)).split(b"\n")
            yield from map(json.loads, lines)
        elif over:
            return


def _end_sessions(leaders: Sequence[subprocess.Popen[bytes]]) -> None:
    """Kill all processes of these sessions. Ray's workers leave their group and parent, but not the session."""
    sessions = {leader.pid for leader in leaders}
    with _uninterrupted():
        while members := [process for process in psutil.process_iter() if _lives_in(process, sessions)]:
            for member in members:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
        for leader in leaders:
            leader.communicate()


def _lives_in(process: psutil.Process, sessions: set[int]) -> bool:
    try:
        return os.getsid(process.pid) in sessions and process.status() != psutil.STATUS_ZOMBIE
    except (OSError, psutil.Error):
        return False


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Ignore SIGINT and SIGTERM, so that a second Ctrl-C cannot cut the clean-up short."""
    handlers = {number: signal.signal(number, signal.SIG_IGN) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
