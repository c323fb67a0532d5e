"""Tasks whose cases have images, and what those need beyond an `Env`."""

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
"""Stands for an image in a row's messages, as veRL has it."""

Size = tuple[int, int]
"""Width and height."""


def size_of(image: bytes) -> Size:
    return Image.open(io.BytesIO(image)).size


class Picture(ABC):
    """An image that stays on disk until it is wanted."""

    @abstractmethod
    def read(self) -> bytes:
        """An upright 8-bit PNG or JPEG."""


@dataclass(frozen=True)
class Squared(Picture):
    """Centred in a black square."""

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
    """The model that will look at the images."""

    name: str
    """Its `model_type`, or its name behind an API."""
    pixels: tuple[int, int] | None = None
    """The least and the most that its processor leaves an image with, if it keeps their shape."""


class ImageEnv(Env[AnyCase]):
    other_abilities: ClassVar[tuple[str, ...]] = ()
    """Further names for its rows."""

    @property
    def abilities(self) -> tuple[str, ...]:
        return (self.ability, *self.other_abilities)

    def settings_for(self, viewer: Viewer) -> dict[str, Any]:
        """The `env.*` keys that follow from the model."""
        return {}

    def pictures(self, case: Any) -> tuple[Picture, ...]:
        """As the model is shown them."""
        return tuple(case.images)

    def demonstration(self, case: AnyCase) -> str | None:
        """The reply to teach in SFT, where that depends on those keys."""
        return None
