"""Expose Ray's private function for each node's free resources. The public way needs a dashboard, which may be off."""

from ray._private.state import available_resources_per_node as free_resources

__all__ = ["free_resources"]
