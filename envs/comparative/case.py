"""The comparative case: one image to classify, or several to choose from."""

from typing import Self

from pydantic import Field, model_validator

from envs.core.case import Text
from envs.core.imaging import ImageCase

LETTERS = ("A", "B", "C", "D")
IMAGE_NAMES = tuple(f"image {letter}" for letter in LETTERS)


class ComparativeCase(ImageCase):
    ground_truth: Text
    """The right answer: a class, or in a comparison the letter of an image."""
    classes: tuple[Text, ...] = Field(min_length=2)
    target: Text | None = None
    """The class to be found in a comparison. It is None in a case with one image."""

    @property
    def options(self) -> tuple[str, ...]:
        return self.classes if self.target is None else LETTERS[: len(self.images)]

    @model_validator(mode="after")
    def _answerable(self) -> Self:
        if (self.target is None) != (len(self.images) == 1):
            raise ValueError("a case has one image and no target, or several images and a target")
        if self.ground_truth not in self.options:
            raise ValueError(f"ground_truth must be one of {', '.join(self.options)}")
        return self
