"""Keep Ray from starting its API server, and its autoscaler.

Even with usage reports off and no dashboard, the first asks cloud metadata addresses who hosts it. A local run
uses nothing else of it, and has no nodes to scale.
"""

from ray._private.node import Node


def apply() -> None:
    Node.start_api_server = lambda node, **_: None
    Node.start_monitor = lambda node: None
