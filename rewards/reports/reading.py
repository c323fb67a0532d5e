"""Define what a scorer extracts from a report: entities and pathology labels."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

Status = Literal["present", "uncertain", "absent"]

NO_FINDING, DEVICES = "No Finding", "Support Devices"
PATHOLOGIES = (
    *("Enlarged Cardiomediastinum", "Cardiomegaly", "Lung Opacity", "Lung Lesion", "Edema", "Consolidation"),
    *("Pneumonia", "Atelectasis", "Pneumothorax", "Pleural Effusion", "Pleural Other", "Fracture", DEVICES, NO_FINDING),
)
"""These are CheXpert's 14 classes, in the order of CheXbert's heads."""
FIVE = ("Cardiomegaly", "Edema", "Consolidation", "Atelectasis", "Pleural Effusion")


@dataclass(frozen=True, slots=True)
class Entity:
    tokens: str
    kind: str
    """The entity's type, which starts with `observation` or `anatomy`."""
    status: Status
    relations: tuple[tuple[str, str], ...] = ()
    """Each relation is a pair of its name and its target's tokens."""


@dataclass(frozen=True, slots=True)
class Reading:
    entities: tuple[Entity, ...] = ()
    labels: Mapping[str, Status] = field(default_factory=dict)
    """The status of each pathology that the report mentions."""

    @property
    def positives(self) -> list[str]:
        """Return the pathologies that are present or uncertain, which CheXbert's F1 counts alike."""
        return [name for name in PATHOLOGIES if self.labels.get(name, "absent") != "absent"]
