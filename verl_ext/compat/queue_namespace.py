"""Give each Ray job a TransferQueue of its own.

TransferQueue names its controller in one namespace for the whole cluster. A second job would find the first one's, and
the two would train on each other's episodes.
"""

from types import SimpleNamespace
from typing import Any

import ray
from transfer_queue import interface
from transfer_queue.controller import TransferQueueController


def _controller_options(namespace: str, **options: Any) -> Any:
    return TransferQueueController.options(**options)


def apply() -> None:
    interface.TransferQueueController = SimpleNamespace(options=_controller_options)
    interface.ray = SimpleNamespace(get=ray.get, kill=ray.kill, get_actor=lambda name, namespace: ray.get_actor(name))
