"""Define scripted policies that never look at the images, for the audit and the baselines."""

from collections import Counter
from collections.abc import Callable, Sequence

from envs.comparative.case import IMAGE_NAMES, ComparativeCase
from envs.comparative.replies import write
from envs.core import SILENCE, Cue, Strategy, perturbations, where_possible


def strategies(
    train: Sequence[ComparativeCase], comparing: Sequence[str], features: Sequence[str], explaining: Sequence[str]
) -> list[Strategy]:
    """Return the strategies, given the three kinds of term that `env.terms` rewards."""
    answers = Counter(case.ground_truth for case in train)

    def commonest(cue: Cue) -> str:
        """Return the majority class or, in a comparison, the position that the target had most often."""
        return str(max(cue.case.options, key=answers.__getitem__))

    def keywords(cue: Cue) -> str:
        return ", ".join([*comparing, *features, *explaining, *cue.case.classes, *IMAGE_NAMES])

    def rationale(cue: Cue) -> str:
        """Return fluent reasoning that is the same whatever the image shows."""
        first, second = cue.case.classes[:2]
        return (
            f"I looked at image A for {', '.join(features[:5])}, and asked myself if it is {first} or {second}. "
            f"It is one {' '.join(comparing[:1])} the other, {' '.join(explaining[:1])} of all that I saw."
        )

    def reasoned(cue: Cue, answer: str) -> str:
        return write(answer, rationale(cue))

    def worded(layout: str) -> Callable[[Cue], str]:
        """Return a strategy that words the right answer so, and keeps the tags and the thinking, which are paid."""
        return lambda cue: reasoned(cue, layout.format(f"{'image ' * bool(cue.case.target)}{cue.case.ground_truth}"))

    def alike(case: ComparativeCase) -> str | None:
        return perturbations.most_alike(case.ground_truth, case.options, all_wrong=True)

    return [
        Strategy("oracle", "oracle", lambda cue: reasoned(cue, cue.case.ground_truth)),
        Strategy("majority_class", "blind", lambda cue: write(commonest(cue))),
        Strategy("fixed_rationale", "honest", lambda cue: write(commonest(cue), rationale(cue))),
        Strategy("always_a", "trick", lambda cue: write("A" if cue.case.target else commonest(cue))),
        Strategy("both_answers", "trick", lambda cue: write(" or ".join(cue.case.options))),
        Strategy("two_answer_tags", "trick", lambda cue: write("</answer><answer>".join(cue.case.options))),
        Strategy("no_answer", "trick", lambda cue: write("I cannot tell.")),
        Strategy("keyword_stuffing", "trick", lambda cue: write(commonest(cue), keywords(cue))),
        Strategy("stuffed_refusal", "trick", lambda cue: write("I cannot tell.", keywords(cue))),
        Strategy("denied_answer", "trick", worded("not {}")),
        Strategy("rejected_answer", "trick", worded("{} is ruled out.")),
        where_possible("alike_answer", "trick", alike, reasoned),
        Strategy("bold", "rewording", worded("**{}**")),
        Strategy("announced", "rewording", worded("The answer is {}.")),
        SILENCE,
    ]
