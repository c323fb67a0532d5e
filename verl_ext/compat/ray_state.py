"""Ray gives each node's free resources only through a private name, or through the dashboard, which may be off."""

from ray._private.state import available_resources_per_node as free_resources

__all__ = ["free_resources"]
