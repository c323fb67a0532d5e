"""Turn a rubric case into its prompt and, if it has an ideal reply, its SFT dialogue."""

from data_builders.dataset import Example, dialogue_of
from envs.rubric.case import RubricCase
from envs.rubric.env import messages_of


def example_of(case: RubricCase, split: str | None = None) -> Example:
    prompt = messages_of(case)
    dialogues = [dialogue_of(prompt, case.ground_truth)] if case.ground_truth else []
    return Example(case, prompt, dialogues, split, text=" ".join(each.content for each in prompt))
