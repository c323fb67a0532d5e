"""The grounding case: an image, a question about it, and the boxes that answer it."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from envs.core.case import Text
from envs.core.imaging import IMAGE_TAG, ImageCase
from envs.grounding.replies import quadruples
from rewards.boxes import Box

_SAME_COORDINATE = 0.011
"""Coordinates closer than this count as equal. It is just over what rounding to two decimals can move."""


class GroundingCase(ImageCase):
    question: Text = Field(exclude=True)
    source: Text = Field(exclude=True)
    ground_truth: tuple[Box, ...]
    label: Text = "finding"
    difficult: tuple[Box, ...] = Field(default=(), exclude=True)
    """Pascal VOC's difficult objects. To miss one costs nothing, and a box on one is not scored."""
    crowds: tuple[Box, ...] = Field(default=(), exclude=True)
    """COCO's regions of many objects. A box within one is not scored."""

    @property
    def taught_boxes(self) -> tuple[Box, ...]:
        """Return the boxes that SFT teaches. It never teaches that a finding which is there is absent."""
        return tuple(sorted(self.ground_truth + self.difficult)) if self.difficult else self.ground_truth or self.crowds

    @classmethod
    def fields_beside_reward_model(cls, row: Mapping[str, Any]) -> dict[str, Any]:
        """Read the image, question, source and label. Other tools may have built the row, so its form is checked."""
        images = super().fields_beside_reward_model(row)
        info, messages = row.get("extra_info") or {}, row.get("prompt") or []
        if missing := [name for name in ("split", "index") if info.get(name) is None]:
            raise ValueError(f"its extra_info has no {' and no '.join(missing)}")
        roles = [message["role"] for message in messages]
        if "assistant" in roles:
            raise ValueError("its prompt has an assistant's turn, which gives the answer away")
        if roles.count("user") != 1:
            raise ValueError("its prompt must hold one message of the user")
        question = "\n\n".join(_text(message["content"]) for message in messages).replace(IMAGE_TAG, "", 1)
        source, label = row.get("data_source"), (row.get("reward_model") or {}).get("label") or "finding"
        group = info.get("group") or f"{source}: {label}"
        return images | {"question": question, "source": source, "label": label, "group": group}

    @field_validator("ground_truth", "difficult", "crowds")
    @classmethod
    def _inside_the_image(cls, boxes: tuple[Box, ...]) -> tuple[Box, ...]:
        for x1, y1, x2, y2 in boxes:
            if not (0 <= x1 < x2 <= 1 and 0 <= y1 < y2 <= 1):
                raise ValueError(f"{[x1, y1, x2, y2]} is no box [x1, y1, x2, y2] from 0 to 1, with x1 < x2 and y1 < y2")
        return boxes

    @model_validator(mode="after")
    def _one_image_and_no_leak(self) -> Self:
        if len(self.images) != 1:
            raise ValueError(f"it has {len(self.images)} images, and boxes belong to one")
        for a, b, c, d in quadruples(self.question):
            readings = [[value / scale for value in box] for box in ((a, b, c, d), (b, a, d, c)) for scale in (1, 1000)]
            for truth in self.ground_truth:
                if any(all(abs(x - y) < _SAME_COORDINATE for x, y in zip(r, truth, strict=True)) for r in readings):
                    raise ValueError("its prompt holds a box of the answer")
        return self


def _text(content: str | list[Mapping[str, Any]]) -> str:
    return content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)
