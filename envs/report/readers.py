"""Extract entities and pathology labels from a report, with the scorers that the config chooses."""

import asyncio
from functools import lru_cache

from envs.core import Episode
from envs.report.scoring import Read
from envs.report.settings import Scorers
from rewards.reports import rules
from rewards.reports.reading import Reading

by_rules = lru_cache(maxsize=4096)(rules.read)


class Readers:
    def __init__(self, chosen: Scorers, episode: Episode) -> None:
        self._chosen, self._hosted = chosen, episode.scorers

    async def entities(self, text: str, reference: bool = False) -> Reading:
        return await self._ask(self._chosen.entities, text, reference)

    async def labels(self, text: str, reference: bool = False) -> Reading:
        return await self._ask(self._chosen.pathologies, text, reference)

    async def report(self, sections: dict[str, str], labelled: str, reference: bool = False) -> Read:
        """Return the entities of each section, and the pathologies and findings of the text `labelled`."""
        whole, *parts = await asyncio.gather(
            self.labels(labelled, reference), *(self.entities(text, reference) for text in sections.values())
        )
        entities = {name: part.entities for name, part in zip(sections, parts, strict=True)}
        return Read(entities, whole.positives, by_rules(labelled).findings)

    async def _ask(self, scorer: str, text: str, reference: bool) -> Reading:
        if not text.strip():
            return Reading()
        return by_rules(text) if scorer == "rules" else await self._hosted[scorer](text, reference)
