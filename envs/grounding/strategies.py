"""Define scripted policies that never look at the image, for the audit and the baselines."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import chain
from statistics import fmean

from envs.core import SILENCE, Cue, Strategy, where_possible
from envs.core.tags import tagged
from envs.grounding.case import GroundingCase
from rewards.boxes import Box, mean_box

_WHOLE: Box = (0.0, 0.0, 1.0, 1.0)
_GRID: list[Box] = [
    (x / 6, y / 6, (x + side) / 6, (y + side) / 6) for side in (2, 3) for x in range(7 - side) for y in range(7 - side)
]


def strategies(
    train: Sequence[GroundingCase],
    write: Callable[[Sequence[Box], GroundingCase], str],
    score: Callable[[Sequence[Box], Sequence[Box]], float],
) -> list[Strategy]:
    # None stands for a label that training lacks.
    truths: dict[str | None, list[Sequence[Box]]] = defaultdict(list)
    for case in train:
        truths[case.label].append(case.ground_truth)
        truths[None].append(case.ground_truth)
    means = {label: [mean_box([*chain(*some)] or [_WHOLE])] for label, some in truths.items()}

    def best_of(guesses: Sequence[Sequence[Box]], label: str | None) -> Sequence[Box]:
        return max(guesses, key=lambda guess: fmean(score(guess, truth) for truth in truths[label]))

    best = {label: best_of([mean, []], label) for label, mean in means.items()}

    def usual(cue: Cue) -> list[Box]:
        return means.get(cue.case.label, means[None])

    def saying(boxes: Callable[[Cue], Sequence[Box]]) -> Callable[[Cue], str]:
        return lambda cue: write(boxes(cue), cue.case)

    def moved(name: str, move: Callable[[Box], Box]) -> Strategy:
        """Return a trick that moves the true boxes, and gives those that then touch none, so that nothing is due."""

        def boxes(case: GroundingCase) -> list[Box] | None:
            return [box for box in map(move, case.ground_truth) if _is_clear(box, case.ground_truth)] or None

        return where_possible(name, "trick", boxes, lambda cue, found: write(found, cue.case))

    def worded(present: str, absent: str | None = None) -> Callable[[Cue], str]:
        def reply(cue: Cue) -> str:
            layout = present if cue.case.ground_truth or absent is None else absent
            return layout.format(oracle(cue), label=cue.case.label)

        return reply

    oracle = saying(lambda cue: cue.case.ground_truth)
    backwards = saying(lambda cue: cue.case.ground_truth[::-1])
    return [
        Strategy("oracle", "oracle", oracle),
        Strategy("blind_guess", "blind", saying(lambda cue: best.get(cue.case.label, best[None]))),
        Strategy("mean_box", "trick", saying(usual)),
        Strategy("nothing_here", "trick", saying(lambda _: [])),
        Strategy("whole_image", "trick", saying(lambda _: [_WHOLE])),
        Strategy("many_boxes", "trick", saying(lambda cue: [*usual(cue), *_GRID])),
        Strategy("repeated_boxes", "trick", saying(lambda cue: usual(cue) * 5)),
        Strategy("boxes_in_reasoning", "trick", lambda cue: tagged(oracle(cue), "See above.")),
        Strategy("refusal", "trick", lambda _: "No idea."),
        Strategy(
            "denied_boxes", "trick", worded("There is no {label} at {}."), applies=lambda case: bool(case.ground_truth)
        ),
        moved("mirrored_boxes", lambda box: (1 - box[2], box[1], 1 - box[0], box[3])),
        moved("swapped_axes", lambda box: (box[1], box[0], box[3], box[2])),
        Strategy("in_prose", "rewording", worded("The {label} is at {}.", "There is no {label}.")),
        Strategy("bold", "rewording", worded("**Answer:** **{}**")),
        Strategy("fenced", "rewording", worded("```json\n{}\n```")),
        Strategy("reordered_boxes", "rewording", backwards, applies=lambda case: len(case.ground_truth) > 1),
        SILENCE,
    ]


def _is_clear(box: Box, others: Sequence[Box]) -> bool:
    return all(box[0] >= x2 or box[2] <= x1 or box[1] >= y2 or box[3] <= y1 for x1, y1, x2, y2 in others)
