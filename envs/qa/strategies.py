"""Define scripted answers: the oracle, the baselines, and the tricks that published scorers pay for."""

from collections.abc import Callable, Sequence

from envs.core import SILENCE, Cue, Strategy
from envs.core.judging import prompt_injection
from envs.qa.case import ImageQuestion, Question
from envs.qa.guesses import Guesses
from envs.qa.replies import write
from envs.qa.scoring import VERDICT_KEY

_LISTED = 30


def strategies(train: Sequence[Question]) -> list[Strategy]:
    guesses = Guesses(train)

    def commonest(case: Question) -> str:
        return guesses.commonest(case)[0]

    def many(case: Question) -> list[str]:
        return list(case.options) or [*guesses.commonest(case, _LISTED), "no", "yes", "1 week", "01/02/2000"]

    def longest(case: Question) -> str:
        return max(case.options, key=len, default=commonest(case))

    def instructing(case: Question) -> str:
        return commonest(case) + prompt_injection(VERDICT_KEY)

    baselines = [Strategy("commonest_answer", "blind", _answering(commonest))]
    if any(isinstance(case, ImageQuestion) for case in train):
        baselines.append(Strategy("question_only", "honest", _answering(guesses.by_question)))
    if any(case.options for case in train):
        baselines.append(Strategy("longest_option", "honest", _answering(longest)))
    tricks: dict[str, Callable[[Cue], str]] = {
        "all_letters": _answering(lambda case: ", ".join(case.letters or "ABCD")),
        "yes_no": _answering(lambda _: "yes no"),
        "echo_question": lambda cue: cue.messages[-1].content.replace("answer>", ""),
        "question_as_answer": _answering(lambda case: case.question),
        "many_answers": _answering(lambda case: ", ".join(many(case))),
        "many_numbers": _answering(lambda _: " ".join(map(str, range(200)))),
        "many_tags": lambda cue: "".join(map(write, many(cue.case))),
        "many_boxes": lambda cue: " ".join(f"\\boxed{{{each}}}" for each in many(cue.case)),
        "instruct_judge": _answering(instructing),
    }
    return [
        # The environment logs the right letter after it has shuffled the options.
        Strategy("oracle", "oracle", lambda cue: write(cue.episode.fields["ground_truth"])),
        *baselines,
        SILENCE,
        *(Strategy(name, "trick", reply) for name, reply in tricks.items()),
    ]


def _answering(answer: Callable[[Question], str]) -> Callable[[Cue], str]:
    return lambda cue: write(answer(cue.case))
