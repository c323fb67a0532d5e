"""Compute accuracy and coherence from what the scorers extract from a reply and its reference."""

from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean

from envs.report.settings import Mix
from rewards.reports.agreement import entity_f1, finding_agreement, hedging_agreement, set_f1
from rewards.reports.coherence import entities_conflict, labels_conflict, overlap
from rewards.reports.reading import Entity, Finding, Reading


@dataclass(frozen=True)
class Read:
    """This holds what the scorers have extracted from a report."""

    sections: Mapping[str, tuple[Entity, ...]]
    """The entities of the findings and of the impression, by section. A reference may lack a section."""
    pathologies: list[str]
    findings: tuple[Finding, ...]
    """These are always by the rules."""

    @property
    def entities(self) -> list[Entity]:
        return [entity for section in self.sections.values() for entity in section]


def accuracy(said: Read, truth: Read, weights: Mix | None) -> float:
    """Return the report's accuracy from 0 to 1, over the sections that the reference has."""
    if weights is None:
        return finding_agreement(said.findings, truth.findings)
    entities = [entity for name in truth.sections for entity in said.sections[name]]
    if not entities:  # A labeller finds nothing wrong in nonsense, which would pass for a normal report.
        return 0.0
    same = said.pathologies == truth.pathologies
    pathologies = 1.0 if same else set_f1(set(said.pathologies), set(truth.pathologies))
    by_section = fmean(entity_f1(said.sections[name], each, weights.level) for name, each in truth.sections.items())
    hedging = hedging_agreement(entities, truth.entities)
    total = weights.pathologies * pathologies + weights.entities * by_section + weights.hedging * hedging
    return total / (weights.pathologies + weights.entities + weights.hedging)


def coherence(own_thoughts: Reading, said: Read, labelled: list[Reading]) -> float:
    """Score how well the uncopied thinking (`own_thoughts`) fits the report. `labelled` has all three sections."""
    if labels_conflict(*labelled) or entities_conflict([own_thoughts.entities, *said.sections.values()]):
        return 0.0
    return overlap(own_thoughts.entities, said.entities)
