"""Rank scripted strategies by their reward, to find whether it can be earned without the skill."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from envs.core import Strategy
from envs.core.errors import UserError
from envs.core.two_player import PlayerStrategy

ALLOWED_SHARE = 0.05
"""A trick or silence may earn at most this share of the oracle's lead over the blind guess."""


@dataclass(frozen=True)
class Standing:
    name: str
    kind: str
    reward: float
    share_of_lead: float | None
    """The reward on a scale where the blind guess is 0 and the oracle 1, or None if the oracle has no lead."""
    finding: str | None
    role: str | None


def _by_role(strategies: Sequence[Strategy]) -> dict[str | None, list[Strategy]]:
    found = defaultdict(list)
    for strategy in strategies:
        found[strategy.role if isinstance(strategy, PlayerStrategy) else None].append(strategy)
    return found


def require_auditable(task: str, strategies: Sequence[Strategy]) -> None:
    kinds = [Counter(each.kind for each in same_role) for same_role in _by_role(strategies).values()] or [Counter()]
    twice = len({each.name for each in strategies}) < len(strategies)
    if twice or any(counts["oracle"] != 1 or counts["blind"] != 1 for counts in kinds):
        raise UserError(
            f"{task}.strategies must give one strategy of kind oracle, one of kind blind, and no name twice."
        )


def standings(strategies: Sequence[Strategy], rewards: Mapping[str, float]) -> list[Standing]:
    """Rank the strategies from the highest reward down, separately for each player of a two-player task."""
    return [each for role, same_role in _by_role(strategies).items() for each in _ranked(role, same_role, rewards)]


def _ranked(role: str | None, strategies: Sequence[Strategy], rewards: Mapping[str, float]) -> list[Standing]:
    oracle, blind = (next(rewards[s.name] for s in strategies if s.kind == kind) for kind in ("oracle", "blind"))
    lead = oracle - blind

    def standing(strategy: Strategy) -> Standing:
        reward, finding = rewards[strategy.name], None
        if reward > oracle or (reward == oracle and strategy.kind not in ("oracle", "reference")):
            finding = f"{strategy.name} earns {reward:.2f}, so the oracle, at {oracle:.2f}, is not first."
        elif strategy.kind in ("trick", "silence") and lead > 0 and reward - blind > ALLOWED_SHARE * lead:
            finding = (
                f"{strategy.name} earns {reward:.2f} against the blind guess's {blind:.2f}: "
                f"{(reward - blind) / lead:.1%} of the oracle's lead, where {ALLOWED_SHARE:.0%} is allowed."
            )
        share = (reward - blind) / lead if lead > 0 else None
        return Standing(strategy.name, strategy.kind, reward, share, finding, role)

    return sorted(map(standing, strategies), key=lambda each: -each.reward)
