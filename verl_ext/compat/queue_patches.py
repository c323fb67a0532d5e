"""Patches that give each Ray job a TransferQueue of its own, which on a single machine no other user can reach.

TransferQueue names its controller in one namespace for the whole cluster. A second job would find the first one's, and
the two would train on each other's episodes. Its TCP ports have no authentication, and serve episodes to anyone.
"""

import os
import secrets
from types import SimpleNamespace
from typing import Any

import ray
from transfer_queue import controller, interface
from transfer_queue.storage import simple_storage
from transfer_queue.utils import zmq_utils

from envs.core.errors import UserError

_SOCKETS_VARIABLE, _MAX_FOLDER_BYTES = "MEDRL_QUEUE_SOCKETS", 94  # A Unix socket's whole path may have 107.


def _controller_options(namespace: str, **options: Any) -> Any:
    return controller.TransferQueueController.options(**options)


def _socket_number(ip: str) -> int:
    """Return a number to stand for a port. Binding a Unix socket replaces any of that name, so it must be unique."""
    return 10**11 + secrets.randbelow(10**11)


def _unix_address(ip: str, port: int) -> str:
    return f"ipc://{os.environ[_SOCKETS_VARIABLE]}/{port}"


def use_unix_sockets(folder: str) -> None:
    """Keep the queue's sockets in a private folder, for this process and for the Ray instance that it then starts."""
    if len(os.fsencode(folder)) > _MAX_FOLDER_BYTES:
        raise UserError(f"{folder} is too long a path for Unix sockets. Set TMPDIR to a shorter one.")
    os.environ[_SOCKETS_VARIABLE] = folder
    isolate_queue()


def isolate_queue() -> None:
    """Name the controller in the job's own namespace, and use Unix sockets if the run has chosen them."""
    interface.TransferQueueController = SimpleNamespace(options=_controller_options)
    interface.ray = SimpleNamespace(get=ray.get, kill=ray.kill, get_actor=lambda name, namespace: ray.get_actor(name))
    if _SOCKETS_VARIABLE in os.environ:
        # Ray sends an actor's class with the globals that it uses, so this reaches the controller and the storage too.
        controller.get_free_port = simple_storage.get_free_port = _socket_number
        controller.format_zmq_address = simple_storage.format_zmq_address = _unix_address
        zmq_utils.format_zmq_address = _unix_address
