"""Read conversations with rubrics: HealthBench's layout, veRL's copies of it, or a table with a row per criterion."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from data_builders.cells import deserialised
from data_builders.columns import GROUPING
from data_builders.dataset import Dataset
from data_builders.prompt_columns import prompt_rows
from data_builders.reader import Reader, Row, as_text
from data_builders.rubric.criteria import criteria_of, tags_of
from data_builders.rubric.examples import example_of
from envs.core.episode import derive_seed
from envs.core.errors import UserError
from envs.rubric.case import Criterion, RubricCase

_OPTIONAL = ("rubrics", "criterion", "points", "tags", "example_tags", "ideal_reply", "category", "id", "prompt_id")
_NESTED = ("reward_model", "extra_info", "ideal_completions_data")
_HEALTHBENCH = "In the layout of HealthBench, which is OpenAI's. Its makers ask that its examples not be posted."


@dataclass
class _Prompt:
    first: Row
    fields: dict[str, Any]
    criteria: list[Criterion]


def conversation_of(cell: Any) -> list[dict[str, str]]:
    """Return a cell's messages. Plain text is one user message, and consecutive ones of a role are joined."""
    if isinstance(cell, str) and re.match(r"\s*\[\s*\{", cell):
        cell = deserialised(cell, "prompt")
    messages: list[dict[str, str]] = []
    for each in cell if isinstance(cell, list) else [{"role": "user", "content": cell}]:
        role, content = each["role"].casefold().replace("developer", "system"), each["content"]
        text = "\n".join(part["text"] for part in content) if isinstance(content, list) else as_text(content)
        if messages and messages[-1]["role"] == role:
            messages[-1]["content"] += f"\n\n{text}"
        elif text or role != "system":
            messages.append({"role": role, "content": text})
    return messages


def _prompt(row: Row) -> _Prompt:
    nested: dict[str, Any] = {}
    for column in _NESTED:
        nested |= {key: value for key, value in (deserialised(row.get(column), column) or {}).items() if value}
    conversation = conversation_of(row.get("prompt"))
    ideal = row.text("ideal_reply") or as_text(nested.get("ideal_completion"))
    story = f"{derive_seed(conversation, row.split):014x}"
    fields = {
        "id": row.text("id") or row.text("prompt_id") or as_text(nested.get("prompt_id")),
        "patient": row.patient or story,
        "group": row.text("category") or None,
        "conversation": conversation,
        "example_tags": tags_of(row.get("example_tags") or nested.get("example_tags")),
        "ground_truth": ideal,
    }
    return _Prompt(row, fields, criteria_of(row, nested.get("rubrics")))


def build(path: Path, reader: Reader, split: str | None) -> Dataset:
    """Build a file's cases. With `split`, all go there."""
    prompts: dict[object, _Prompt] = {}
    for number, row in enumerate(prompt_rows(reader, path, ["prompt"], [*_OPTIONAL, *_NESTED, *GROUPING])):
        with row.parsing():
            read = _prompt(row)
        # The rows of one prompt's criteria have the same id, or else the same text.
        same = read.fields["id"] or derive_seed(read.fields["patient"], read.fields["conversation"])
        key = same if row.has("criterion") else number
        if (first := prompts.setdefault(key, read)) is not read:
            if first.fields["conversation"] != read.fields["conversation"]:
                raise UserError(f"{row.place}: it has the id of {first.first.place}, and another prompt.")
            first.criteria += read.criteria
            first.fields = {name: value or read.fields[name] for name, value in first.fields.items()}

    first_row = next(iter(prompts.values())).first
    healthbench = first_row.has("prompt_id")
    credit = _HEALTHBENCH if healthbench else "The user's own cases."
    data = Dataset("healthbench" if healthbench else "rubric", "rubric", credit, [path], reward_style="rubric")
    if healthbench and not split and not first_row.has("split"):
        data.notes.append("It is divided into train, val and test at random. For published scores, add --split test.")
    conversations = {derive_seed(each.fields["conversation"]) for each in prompts.values()}
    if first_row.has("criterion") and len(conversations) < len(prompts):
        data.notes.append("Some equal prompts are separate cases. If `id` only numbers the rows, add --column id=")
    for number, each in enumerate(prompts.values(), 1):
        with each.first.parsing():
            fields = each.fields | {"id": each.fields["id"] or f"prompt-{number}", "rubrics": each.criteria}
            case = RubricCase.model_validate(fields)
        data.state_split(each.first.place, case.patient, None if split else each.first.split)
        data.examples.append(example_of(case, split))
        data.counts.update({"criteria": len(case.rubrics), "cases with no ideal reply for SFT": not case.ground_truth})
    return data
