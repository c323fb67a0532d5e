"""Keep Ray from starting its API server.

Even with usage reports off and no dashboard, that process asks cloud metadata addresses who hosts it. A local run
uses nothing else of it.
"""

from ray._private.node import Node


def apply() -> None:
    Node.start_api_server = lambda node, **_: None
