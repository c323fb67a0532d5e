"""Keeps Ray from starting its API server.

Even with usage reports off and no dashboard, that process asks cloud metadata addresses who hosts it. A local run
uses nothing else of it.
"""

from typing import Any

from ray._private.node import Node


def apply() -> None:
    def start_nothing(node: Node, **_: Any) -> None:
        return None

    Node.start_api_server = start_nothing
