"""Parse and write the doctor's turns, each of which is a question, an order of tests or a verdict."""

import re
from dataclasses import dataclass
from functools import lru_cache

from envs.core import Reply, read_answer, read_fields
from envs.core.tags import TAG, strict_answer, tagged, without_markdown
from rewards.answers import WITHDRAWAL, second_thoughts, without_explanation, without_framing
from rewards.words import name_key

_LABEL = re.compile(r"\b(Question|Diagnosis|Recommendation) ?[:：]", re.IGNORECASE)
_ORDER_LABEL = re.compile(r"(?:Tests?|Exam(?:ination)?) ?[:：]", re.IGNORECASE)
_NEXT_PART = re.compile(r"\n(?=\n|\w+(?: \w+)?:)")
_LABELS = {
    "question": "question",
    "diagnosis": "(?<!differential )diagnosis",
    "recommendation": "recommendations?",
    "test": r"(?<!\w )(?:tests?|exam(?:ination)?)",
}


@dataclass(frozen=True)
class Question:
    text: str

    @property
    def single(self) -> bool:
        return self.text.count("?") + self.text.count("？") == 1


@dataclass(frozen=True)
class Verdict:
    diagnosis: str
    recommendation: str = ""


@dataclass(frozen=True)
class Order:
    text: str
    """The names of one or more examinations or tests."""


Move = Question | Order | Verdict


@lru_cache(maxsize=4096)
def parse_move(reply: str) -> Move | None:
    """Return the move in `<think>...</think><answer>...</answer>`, or None for a malformed reply."""
    if (answer := strict_answer(reply)) is None:
        return None
    before, *labelled = (piece.strip() for piece in _LABEL.split(without_markdown(answer)))
    labels, texts = [label.lower() for label in labelled[0::2]], labelled[1::2]
    if not labels and (label := _ORDER_LABEL.match(before)):
        named = _ORDER_LABEL.sub(",", before[label.end() :]).strip()
        return Order(named) if re.search(r"\w", named) else None
    if before or not all(texts):
        return None
    if labels == ["question"]:
        return Question(*texts)
    if labels in (["diagnosis"], ["diagnosis", "recommendation"]):
        return Verdict(*texts)
    return None


def in_format(reply: Reply) -> bool:
    """Return whether a reply is exactly a think block and an answer block with one labelled move."""
    return parse_move(reply.raw) is not None


def read_move(reply: Reply, concluding: bool = False) -> Move | None:
    """Return a reply's one move, in any format. When the doctor is `concluding`, a bare statement is the diagnosis."""
    if move := parse_move(reply.raw):
        return move
    said = read_fields(reply, _LABELS, in_prose=["diagnosis", "recommendation"])
    [unlabelled], advice = said[""], "\n".join(said["recommendation"])
    if said["diagnosis"]:
        diagnoses = {name_key(without_explanation(each)): _statement(each) for each in said["diagnosis"]}
        return None if len(diagnoses) > 1 or said["question"] else Verdict(diagnoses.popitem()[1], advice)
    if said["question"]:
        return Question(" ".join(each.partition("\n\n")[0] for each in said["question"]))
    if said["test"]:
        return Order(", ".join(map(without_explanation, said["test"])))
    if unlabelled.endswith(("?", "？")):
        return Question(unlabelled.rpartition("\n\n")[2].strip())
    if concluding and not reply.cut and (stated := read_answer(Reply(unlabelled) if advice else reply)):
        _, found, rest = unlabelled.rpartition(without_explanation(stated).rstrip("."))
        explained = rest.rstrip(".") if found and not rest.startswith(" ") else ""
        return Verdict(_statement(without_framing(stated) + explained), advice)
    return None


def _statement(text: str) -> str:
    """Return a diagnosis with its explanation, for the grader: its paragraph, or all if the rest may take it back."""
    first = _NEXT_PART.split(text)[0]
    if WITHDRAWAL.search(rest := text[len(first) :]) or any(second_thoughts(rest)):
        return text
    name, _, prose = first.partition("\n")
    return f"{name.rstrip('. ')}. {prose}" if prose and without_explanation(first) != first.strip() else first


def complete_move(typed: str) -> str:
    """Add the tags, and the label of a question or a diagnosis, where a person who types has left them out."""
    if TAG.search(typed):
        return typed
    typed = typed.strip()
    labelled = _LABEL.match(typed) or _ORDER_LABEL.match(typed)
    label = "" if labelled else "Question: " if typed.endswith(("?", "？")) else "Diagnosis: "
    return tagged("", f"{label}{typed}")


def write_move(thought: str, move: Move) -> str:
    if isinstance(move, Question):
        answer = f"Question: {move.text}"
    elif isinstance(move, Order):
        answer = f"Test: {move.text}"
    else:
        advice = f"\nRecommendation: {move.recommendation}" if move.recommendation else ""
        answer = f"Diagnosis: {move.diagnosis}{advice}"
    return tagged(thought, answer)
