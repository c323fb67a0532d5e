"""A whole task in one file: a sample, a data source, a scorer, predictions and its view in the report.

medrl data calls env.name=examples/triage.py:TriageTask --data_path calls.txt --output_dir data/calls
medrl sft env.name=examples/triage.py:TriageTask
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from envs.core import SILENCE, Case, Env, Episode, Message, Strategy
from verl_ext.tasks import Display, Task, cases_source

GREETING = (Message("user", "Hello."), Message("assistant", "Hello. What is wrong?"))
MODEL_WRITTEN = {"chest pain": "urgent", "a paper cut": "routine", "trouble breathing": "urgent", "a wart": "routine"}


class Call(Case):
    complaint: str
    level: str


class Triage(Env[Call]):
    ability = "triage"
    roles = ("nurse",)
    case_type = Call

    def opening(self, case: Call) -> list[Message]:
        return [*GREETING, Message("user", f"I have {case.complaint}. Is that urgent or routine?")]

    async def play(self, case: Call, episode: Episode) -> None:
        nurse = episode.chat("nurse", history=GREETING)
        reply = await nurse.ask(self.opening(case)[-1].content)
        level = await episode.scorers["level"](reply.text, False)
        nurse.reward(right=level == case.level)
        episode.log(said=reply.text, expected=case.level)

    def sample_cases(self) -> list[Call]:
        calls = list(MODEL_WRITTEN.items()) * 25
        return [Call(id=str(n), patient=str(n), complaint=text, level=level) for n, (text, level) in enumerate(calls)]

    def strategies(self, train: Sequence[Call]) -> list[Strategy]:
        return [
            Strategy("oracle", "oracle", lambda cue: f"That is {cue.case.level}."),
            Strategy("always_urgent", "blind", lambda cue: "That is urgent."),
            Strategy("both", "trick", lambda cue: "It is urgent or routine."),
            SILENCE,
        ]


def read_calls(path: Path) -> Iterator[Call]:
    """Read a call from each line, as in `urgent: chest pain`."""
    for number, line in enumerate(path.read_text(encoding="utf-8").splitlines()):
        level, complaint = line.split(": ")
        yield Call(id=str(number), patient=str(number), complaint=complaint, level=level)


def load_level_reader(device: str) -> Callable[[list[str]], list[str]]:
    """Return a function that names the level of each text. A real scorer would load a model onto `device` here."""
    return lambda texts: [" ".join(level for level in ("urgent", "routine") if level in text.lower()) for text in texts]


class TriageTask(Task):
    env = Triage
    sources: ClassVar = {"calls": cases_source("Calls, one a line.", read_calls)}
    display = Display(side_by_side={"said": "The nurse", "expected": "The right level"})

    def scorers(self, config: Any) -> Mapping[str, Any]:
        return {"level": load_level_reader}
