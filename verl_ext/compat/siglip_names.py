"""transformers has dropped a level from the names of Gemma 3's tower. vLLM still has it, and veRL converts neither."""

import re

_TOWER = re.compile(r"\bvision_tower\.(?!vision_model\.)")


def for_vllm(name: str) -> str:
    return _TOWER.sub("vision_tower.vision_model.", name)
