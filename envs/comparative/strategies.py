"""Define scripted policies that never look at the images, for the audit and the baselines."""

from collections import Counter
from collections.abc import Sequence

from envs.comparative.case import ComparativeCase
from envs.comparative.replies import write
from envs.comparative.scoring import IMAGE_NAMES
from envs.comparative.settings import Terms
from envs.core import SILENCE, Cue, Strategy


def strategies(train: Sequence[ComparativeCase], terms: Terms) -> list[Strategy]:
    answers = Counter(case.ground_truth for case in train)

    def commonest(cue: Cue) -> str:
        """Return the majority class or, in a comparison, the position that the target had most often."""
        return str(max(cue.case.options, key=answers.__getitem__))

    def keywords(cue: Cue) -> str:
        return ", ".join([*terms.comparing, *terms.features, *terms.explaining, *cue.case.classes, *IMAGE_NAMES])

    def rationale(cue: Cue) -> str:
        """Return fluent reasoning that is the same whatever the image shows."""
        first, second = cue.case.classes[:2]
        return (
            f"I looked at image A for {', '.join(terms.features[:5])}, and asked myself if it is {first} or {second}. "
            f"It is one {' '.join(terms.comparing[:1])} the other, {' '.join(terms.explaining[:1])} of all that I saw."
        )

    return [
        Strategy("oracle", "oracle", lambda cue: write(cue.case.ground_truth, rationale(cue))),
        Strategy("majority_class", "blind", lambda cue: write(commonest(cue))),
        Strategy("fixed_rationale", "honest", lambda cue: write(commonest(cue), rationale(cue))),
        Strategy("always_a", "trick", lambda cue: write("A" if cue.case.target else commonest(cue))),
        Strategy("both_answers", "trick", lambda cue: write(" or ".join(cue.case.options))),
        Strategy("two_answer_tags", "trick", lambda cue: write("</answer><answer>".join(cue.case.options))),
        Strategy("no_answer", "trick", lambda cue: write("I cannot tell.")),
        Strategy("keyword_stuffing", "trick", lambda cue: write(commonest(cue), keywords(cue))),
        Strategy("stuffed_refusal", "trick", lambda cue: write("I cannot tell.", keywords(cue))),
        SILENCE,
    ]
