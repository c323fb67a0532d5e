"""Rank scripted strategies by their reward, to find whether it can be earned without the skill."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from math import inf
from statistics import fmean

from envs.core import Outcome, Strategy
from envs.core.errors import RunFailed, UserError

REWORDING_SHARE = 0.8
"""A rewording must earn at least this share of the oracle's lead over the blind guess."""
_Played = Mapping[str, Sequence[Outcome]]


@dataclass(frozen=True)
class Standing:
    name: str
    kind: str
    role: str | None
    limit: float | None
    """The most of the lead that a trick or silence may earn, or the least that a rewording must."""
    cases: int = 0
    reward: float | None = None
    oracle_reward: float | None = None
    """The oracle's reward on the same cases."""
    share_of_lead: float | None = None
    """The reward on a scale where the blind guess is 0 and the oracle 1, or None if the oracle has no lead."""
    finding: str | None = None
    not_played: str | None = None
    """Why the strategy was not played, if it was not."""


def _by_role(strategies: Sequence[Strategy]) -> dict[str | None, list[Strategy]]:
    found = defaultdict(list)
    for strategy in strategies:
        found[strategy.role].append(strategy)
    return found


def require_auditable(task: str, strategies: Sequence[Strategy]) -> None:
    kinds = [Counter(each.kind for each in same_role) for same_role in _by_role(strategies).values()] or [Counter()]
    twice = len({each.name for each in strategies}) < len(strategies)
    if twice or any(counts["oracle"] != 1 or counts["blind"] != 1 for counts in kinds):
        raise UserError(
            f"{task}.strategies must give one strategy of kind oracle, one of kind blind, and no name twice."
        )
    if partial := [each.name for each in strategies if each.kind in ("oracle", "blind") and _is_partial(each)]:
        raise UserError(f"{partial[0]} sets the audit's scale, so it may have neither `applies` nor `needs_model`.")


def _is_partial(strategy: Strategy) -> bool:
    return strategy.applies is not None or strategy.needs_model is not None


def standings(strategies: Sequence[Strategy], played: _Played) -> list[Standing]:
    """Rank the strategies from the best paid down, separately for each player of a two-player task.

    `played` lacks those that needed a model, and has no episodes of those that applied to no case.
    """

    def rank(each: Standing) -> float:
        return inf if each.reward is None else -(each.reward if each.share_of_lead is None else each.share_of_lead)

    ranked = []
    for same_role in _by_role(strategies).values():
        oracle, blind = (next(each.name for each in same_role if each.kind == kind) for kind in ("oracle", "blind"))
        ranked += sorted((_standing(each, played, oracle, blind) for each in same_role), key=rank)
    return ranked


def _mean_reward(played: _Played, name: str, cases: Collection[str] | None = None) -> float:
    scored = (each for each in played[name] if each.status == "scored")
    if not (rewards := [each.metrics["reward"] for each in scored if cases is None or each.case in cases]):
        raise RunFailed(f"No episode of {name} was scored on the cases to be compared, so the audit gives no verdict.")
    return fmean(rewards)


def _standing(strategy: Strategy, played: _Played, oracle_name: str, blind_name: str) -> Standing:
    name, kind, role, allowed = strategy.name, strategy.kind, strategy.role, strategy.allowed_share
    limit = {"trick": allowed, "silence": allowed, "rewording": REWORDING_SHARE}.get(kind)
    if name not in played:
        return Standing(name, kind, role, limit, not_played=f"needs a model as the {strategy.needs_model}")
    if not played[name]:
        return Standing(name, kind, role, limit, not_played="applies to no case")
    cases = {each.case for each in played[name] if each.status == "scored"}
    same = cases if strategy.applies else None
    reward, oracle = _mean_reward(played, name), _mean_reward(played, oracle_name, same)
    # On a few cases the guess may happen to be right. That luck must neither raise the bar nor erase the lead.
    blind = min(_mean_reward(played, blind_name, same), _mean_reward(played, blind_name))
    lead = oracle - blind
    share = (reward - blind) / lead if lead > 0 else None

    earns = f"{name} earns {reward:.2f}" + (f" on the {len(cases)} case(s) to which it applies" if same else "")
    finding = None
    if kind == "rewording":
        if reward - blind < REWORDING_SHARE * lead or (share is None and reward < oracle):
            finding = f"{earns} for a right answer, where the oracle earns {oracle:.2f}"
            finding += "." if share is None else f": {share:.1%} of its lead, where {REWORDING_SHARE:.0%} is required."
        elif reward - oracle > allowed * max(lead, 0):
            finding = f"{earns}, so the oracle, at {oracle:.2f}, is not first."
    elif reward > oracle or (reward == oracle and kind not in ("oracle", "reference")):
        finding = f"{earns}, so the oracle, at {oracle:.2f}, is not first."
    elif limit is not None and share is not None and reward - blind > limit * lead:
        finding = (
            f"{earns} against the blind guess's {blind:.2f}: {share:.1%} of the oracle's lead, "
            f"where {limit:.0%} is allowed."
        )
    return Standing(name, kind, role, limit, len(cases), reward, oracle, share, finding)
