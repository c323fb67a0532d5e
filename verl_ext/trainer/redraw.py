"""Replace the groups whose rollouts all score alike with other cases' groups: DAPO's dynamic sampling.

veRL's own has no bound on its tries, and takes the new cases from the data loader, whose position would then depend
on the rewards. Here they are drawn by the seed and the step, so a resumed run draws what an unbroken one does.
"""

import math
import random
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from envs.core import Case, Env
from envs.core.episode import derive_seed
from envs.core.errors import UserError, suggestion
from rewards.groups import all_equal
from verl_ext.rollout.dispatcher import Group

DEFAULT_TRIES = 10
DROPPED = "dropped_by_filter_groups"
"""This field marks the log line of an episode that was played and not trained on."""


def is_flat(group: Group, metric: str) -> bool:
    """Return whether a case's rollouts can be compared, and `metric` is the same wherever they are."""
    compared = defaultdict(list)
    for record in (each for each in group if each.status == "scored"):
        for chat in (each for each in record.episode.chats if each.kind == "policy"):
            value = sum(chat.rewards.values()) if metric == "reward" else record.episode.metrics.get(metric)
            if value is not None:
                compared[chat.role, chat.situation].append(value)
    flat = [all_equal(values) for values in compared.values() if len(values) > 1]
    return bool(flat) and all(flat)


@dataclass(frozen=True)
class Redraw:
    env: Env[Any]
    rows: Sequence[Mapping[str, Any]]
    """These are the training rows, from which new cases are drawn."""
    seed: int
    metric: str
    tries: int
    """A step plays at most this many batches, counting its first."""
    batch_size: int = 1

    async def fill(
        self, first: list[Group], step: int, play: Callable[[list[Case]], Awaitable[list[Group]]], position: int = 0
    ) -> tuple[list[Group], list[Group]]:
        """Return as many groups as `first` to train on, and the others that were played. Flat ones may remain.

        `position` is where `first` begins in the step's batch, if it is only a part of that.
        """
        if len(first) >= self.batch_size:  # A part of a batch may lack a metric that only some episodes have.
            self._require_metric(first)
        batch, dropped = list(first), list[Group]()
        open_places = [place for place, group in enumerate(batch) if is_flat(group, self.metric)]
        seed = derive_seed(self.seed, step, "redraw") + position
        new_cases, played = self._new_cases(seed, {group[0].case.id for group in first}), len(first)
        for _ in range(self.tries - 1):
            # Play as many as should fill the batch, by the share of groups that were useful so far.
            useful = len(batch) - len(open_places)
            count = min(len(batch), math.ceil(len(open_places) * played / useful)) if useful else len(batch)
            if not (cases := list(islice(new_cases, count))):
                break
            played += len(cases)
            for group in await play(cases):
                if open_places and not is_flat(group, self.metric):
                    place = open_places.pop(0)
                    batch[place], group = group, batch[place]
                dropped.append(group)
        for record in (record for group in dropped for record in group):
            record.episode.log(**{DROPPED: True})
        return batch, dropped

    def _new_cases(self, seed: int, seen: set[str]) -> Iterator[Case]:
        """Yield training cases in a random order. One that the step has played would only repeat its rollouts."""
        for row in random.Random(seed).sample(self.rows, len(self.rows)):
            if (case := self.env.case_of(row)).id not in seen:
                seen.add(case.id)
                yield case

    def _require_metric(self, groups: Sequence[Group]) -> None:
        scored = [record for group in groups for record in group if record.status == "scored"]
        found = sorted({"reward", *(name for record in scored for name in record.episode.metrics)})
        if scored and self.metric not in found:
            raise UserError(
                f"algorithm.filter_groups.metric={self.metric} is none of the metrics: {', '.join(found)}."
                + suggestion(self.metric, found)
            )
