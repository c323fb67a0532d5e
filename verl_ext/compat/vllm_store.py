"""A patch to torch that keeps the store at which a vLLM engine's ranks meet on loopback.

torch's `TCPStore` listens on every interface, whatever address it is given, unless it is handed a socket. vLLM's worker
imports this module as its `worker_extension_cls`, before it joins the other ranks, so the import applies the patch.
"""

import importlib
import socket
from typing import Any

from torch.distributed import TCPStore

_LOOPBACK = {"127.0.0.1": socket.AF_INET, "::1": socket.AF_INET6}


class LoopbackStore:
    """The worker extension by which vLLM imports this module."""


def _store(host_name: str, port: int, is_master: bool, **options: Any) -> TCPStore:
    if is_master and host_name in _LOOPBACK:
        options["master_listen_fd"] = socket.create_server((host_name, port), family=_LOOPBACK[host_name]).detach()
    return TCPStore(host_name=host_name, port=port, is_master=is_master, **options)


# The attribute `torch.distributed.rendezvous` is a function, which hides the module.
importlib.import_module("torch.distributed.rendezvous").TCPStore = _store  # type: ignore[attr-defined]
