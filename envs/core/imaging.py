"""Define the case and environment classes for tasks with images."""

import io
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from PIL import Image, ImageOps
from pydantic import ConfigDict, Field

from envs.core.case import AnyCase, Case
from envs.core.env import Env

MAX_IMAGES = 4
IMAGE_TAG = "<image>"
"""The mark for the place of an image in a row's messages, as in veRL."""

Size = tuple[int, int]
"""An image's size is its width and then its height."""


def size_of(image: bytes) -> Size:
    return Image.open(io.BytesIO(image)).size


class Picture(ABC):
    """An image that stays on disk until it is read."""

    @abstractmethod
    def read(self) -> bytes:
        """Return the image as an upright 8-bit PNG or JPEG."""


@dataclass(frozen=True)
class Squared(Picture):
    """Another picture, centred in a black square."""

    picture: Picture

    def read(self) -> bytes:
        image, stream = Image.open(io.BytesIO(self.picture.read())), io.BytesIO()
        ImageOps.pad(image, (max(image.size),) * 2).save(stream, "PNG", compress_level=1)
        return stream.getvalue()


class ImageCase(Case):
    model_config = ConfigDict(arbitrary_types_allowed=True)

    images: tuple[Picture, ...] = Field(exclude=True, min_length=1, max_length=MAX_IMAGES)

    @classmethod
    def fields_beside_reward_model(cls, row: Mapping[str, Any]) -> dict[str, Any]:
        if not row.get("images"):
            raise ValueError("it has no image")
        return {"images": row["images"]}

    def read_images(self) -> tuple[bytes, ...]:
        return tuple(picture.read() for picture in self.images)


@dataclass(frozen=True)
class Viewer:
    """The model that will be shown the images."""

    name: str
    """The model's `model_type`, or its name behind an API."""
    pixels: tuple[int, int] | None = None
    """The fewest and most pixels that the model's processor resizes an image to, if it keeps the aspect ratio."""


class ImageEnv(Env[AnyCase]):
    other_abilities: ClassVar[tuple[str, ...]] = ()
    """The environment also plays the rows whose `ability` column has one of these values."""

    @property
    def abilities(self) -> tuple[str, ...]:
        return (self.ability, *self.other_abilities)

    def settings_for(self, viewer: Viewer) -> dict[str, Any]:
        """Return the values of the `env.*` keys that depend on which model is shown the images."""
        return {}

    def pictures(self, case: Any) -> tuple[Picture, ...]:
        """Return the case's images as the model is shown them."""
        return tuple(case.images)

    def demonstration(self, case: AnyCase) -> str | None:
        """Return the target reply for SFT if it depends on the `env.*` keys, and None otherwise."""
        return None
