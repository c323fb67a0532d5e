"""The report case: one study's images, and the radiologist's report."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import Field, computed_field, model_validator

from envs.core.imaging import MAX_IMAGES, ImageCase, Picture
from envs.report.replies import joined


class ReportCase(ImageCase):
    images: tuple[Picture, ...] = Field(exclude=True, max_length=MAX_IMAGES)
    """The study's images. A data set that was built for audits alone has none."""
    views: tuple[str, ...] = ()
    """The view of each image: frontal, lateral, or empty if the source does not say."""
    indication: str = ""
    findings: str = ""
    impression: str = ""
    thinking: str = ""
    """The reasoning that SFT teaches. No reward reads it."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def ground_truth(self) -> str:
        return joined(self.findings, self.impression)

    @classmethod
    def fields_beside_reward_model(cls, row: Mapping[str, Any]) -> dict[str, Any]:
        return {"images": row.get("images") or ()}

    @model_validator(mode="after")
    def _reported(self) -> Self:
        if not self.ground_truth:
            raise ValueError("it has neither findings nor an impression")
        return self
