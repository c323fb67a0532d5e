"""veRL has a public registry for rollout replicas, but only a private table for the side that receives weights."""

from verl.workers.rollout.base import _ROLLOUT_REGISTRY


def register(name: str, rollout: type) -> None:
    _ROLLOUT_REGISTRY[name, "async"] = f"{rollout.__module__}.{rollout.__name__}"
