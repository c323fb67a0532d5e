"""Say which kind of answer a question wants of the reader, and write a reply."""

from collections.abc import Hashable

from envs.core import Reply, reader
from envs.core.tags import TAG, tagged
from envs.qa.case import READERS, Question
from rewards.answers import as_quantity, read_quantity, read_yes_no


def write(answer: str, thought: str = "") -> str:
    return tagged(TAG.sub(" ", thought), answer) if thought else f"<answer>{answer}</answer>"


def read_answer(reply: Reply, case: Question) -> Hashable | None:
    """Return the reply's answer as a letter, a quantity, its own words and so on, or None for none or several."""
    if case.options:
        return reader.read_choice(reply, case.options)
    if case.kind == "yes_no":
        return reader.read_answer(reply, lambda text: read_yes_no(text, case.question))
    if case.kind != "text":
        return reader.read_answer(reply, READERS[case.kind])
    # Where the words asked for are a quantity, they are looked for as a number is.
    amount = as_quantity(case.ground_truth) and reader.read_answer(reply, lambda text: read_quantity(text) and text)
    return amount or reader.read_answer(reply)
