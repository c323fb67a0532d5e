"""What a scorer finds in a report."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

Status = Literal["present", "uncertain", "absent"]

NO_FINDING, DEVICES = "No Finding", "Support Devices"
PATHOLOGIES = (
    *("Enlarged Cardiomediastinum", "Cardiomegaly", "Lung Opacity", "Lung Lesion", "Edema", "Consolidation"),
    *("Pneumonia", "Atelectasis", "Pneumothorax", "Pleural Effusion", "Pleural Other", "Fracture", DEVICES, NO_FINDING),
)
"""CheXpert's, in the order of CheXbert's heads."""
FIVE = ("Cardiomegaly", "Edema", "Consolidation", "Atelectasis", "Pleural Effusion")


@dataclass(frozen=True, slots=True)
class Entity:
    tokens: str
    kind: str
    """It starts with `observation` or `anatomy`."""
    status: Status
    relations: tuple[tuple[str, str], ...] = ()
    """Each a relation's name, and its target's tokens."""


@dataclass(frozen=True, slots=True)
class Reading:
    entities: tuple[Entity, ...] = ()
    labels: Mapping[str, Status] = field(default_factory=dict)
    """Of the pathologies that are mentioned."""

    @property
    def positives(self) -> list[str]:
        """An uncertain one counts, as in CheXbert's F1."""
        return [name for name in PATHOLOGIES if self.labels.get(name, "absent") != "absent"]
