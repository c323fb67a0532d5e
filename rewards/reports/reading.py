"""Define what a scorer extracts from a report: entities, pathology labels and findings."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

Status = Literal["present", "uncertain", "absent"]

NO_FINDING, DEVICES = "No Finding", "Support Devices"
PATHOLOGIES = (
    *("Enlarged Cardiomediastinum", "Cardiomegaly", "Lung Opacity", "Lung Lesion", "Edema", "Consolidation"),
    *("Pneumonia", "Atelectasis", "Pneumothorax", "Pleural Effusion", "Pleural Other", "Fracture", DEVICES, NO_FINDING),
)
"""CheXpert's 14 classes, in the order of CheXbert's heads."""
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
class Finding:
    """An abnormality that a report affirms, hedges or denies, under one name for all its wordings."""

    name: str
    status: Status
    side: str = ""
    """Left, right, or empty if the report does not say. A bilateral finding is one for each side."""
    details: frozenset[tuple[str, str]] = frozenset()
    """Pairs of a kind and a value, such as ("degree", "mild") or ("size", "12 mm")."""
    implied: bool = False
    """Whether it is denied only by calling something normal."""
    known: bool = True
    """False for a word that no list has, which is taken for a finding since nothing shows it to be normal."""
    context: str = ""
    """The terms of an unknown word's phrase, among which it may name a disease."""
    located: bool = False
    """Whether an unknown word has a size, or a site and a side or degree, as a remark on technique has not."""

    @property
    def base(self) -> str:
        """Return the name without its site: "fracture" for "fracture of rib"."""
        return self.name.partition(" of ")[0]


@dataclass(frozen=True, slots=True)
class Reading:
    entities: tuple[Entity, ...] = ()
    labels: Mapping[str, Status] = field(default_factory=dict)
    """The status of each pathology that the report mentions."""
    findings: tuple[Finding, ...] = ()

    @property
    def positives(self) -> list[str]:
        """Return the pathologies that are present or uncertain, which CheXbert's F1 counts alike."""
        return [name for name in PATHOLOGIES if self.labels.get(name, "absent") != "absent"]
