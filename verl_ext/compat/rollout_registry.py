"""Register a class that receives weights in veRL's private table. Only rollout replicas have a public registry."""

from verl.workers.rollout.base import _ROLLOUT_REGISTRY


def register(name: str, rollout: type) -> None:
    _ROLLOUT_REGISTRY[name, "async"] = f"{rollout.__module__}.{rollout.__name__}"
