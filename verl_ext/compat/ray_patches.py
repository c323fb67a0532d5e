"""Patches to Ray, and its private function for each node's free resources, whose public twin needs a dashboard."""

from ray._private.node import Node
from ray._private.state import available_resources_per_node as free_resources

__all__ = ["free_resources", "skip_api_server"]


def skip_api_server() -> None:
    """Keep Ray from starting its API server and its autoscaler.

    Even with usage reports off and no dashboard, the first asks cloud metadata addresses who hosts it. A local run
    uses nothing else of it, and has no nodes to scale.
    """
    Node.start_api_server = lambda node, **_: None
    Node.start_monitor = lambda node: None
