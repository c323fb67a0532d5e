"""Restore for vLLM the level that transformers dropped from the names of SigLIP's weights. veRL does not."""

import re

_TOWER = re.compile(r"\bvision_tower\.(?!vision_model\.)")


def for_vllm(name: str) -> str:
    return _TOWER.sub("vision_tower.vision_model.", name)
