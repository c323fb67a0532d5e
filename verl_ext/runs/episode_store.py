"""Store episodes in a file as they end, so that an interrupted evaluation can be resumed."""

import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from envs.core import Outcome
from envs.core.errors import UserError
from envs.core.record import Record
from verl_ext.runs.case_names import CaseNames
from verl_ext.runs.run_folder import append_lines, discarded

Key = tuple[str | None, str, int]
"""An episode is identified by its strategy (None for the policy), its case's id and its rollout's number."""


def read_episodes(file: Path) -> Iterator[tuple[bytes, dict[str, Any] | None]]:
    """Yield each raw line with its parsed episode, which is None for a last line that a kill cut short."""
    with file.open("rb") as stream:
        for number, raw in enumerate(stream, 1):
            try:
                line = json.loads(raw) if raw.endswith(b"\n") else None
                if line is not None:
                    Outcome.from_json(line)
            except (ValueError, KeyError, TypeError) as error:
                raise UserError(f"{file}, line {number}, is no episode. Mend or remove that line.") from error
            yield raw, line


def played_episodes(file: Path) -> Iterator[dict[str, Any]]:
    """Yield the episodes of a log, if there is one, that a resumed evaluation need not play again."""
    if file.exists():
        yield from (line for _, line in read_episodes(file) if line and line["status"] != "failed")


class EpisodeStore:
    def __init__(self, file: Path, wanted: Collection[Key]) -> None:
        """Load the wanted episodes. Failed, repeated and unwanted ones move to the `.discarded` file."""
        self._file = file
        self.outcomes: dict[Key, Outcome] = {}
        if not file.exists():
            return
        kept, dropped, names = file.with_name(f".{file.name}.partial"), [], CaseNames([file.parent])
        with kept.open("wb") as stream:
            for raw, logged in read_episodes(file):
                line = logged and names.with_ids(logged)
                key = line and (line.get("strategy"), line["case"], line["rollout"])
                if line and key and key in wanted and key not in self.outcomes and line["status"] != "failed":
                    self.outcomes[key] = Outcome.from_json(line)
                    stream.write(raw)
                else:
                    dropped.append(raw.rstrip(b"\n") + b"\n")
        if dropped:
            with discarded(file).open("ab") as stream:
                stream.writelines(dropped)
        kept.replace(file)

    def add(self, strategy: str | None, record: Record) -> None:
        append_lines(self._file, [record.as_json() | ({"strategy": strategy} if strategy else {})])
        self.outcomes[strategy, record.case.id, record.rollout] = record.outcome

    def of(self, strategy: str | None) -> list[Outcome]:
        return [outcome for key, outcome in self.outcomes.items() if key[0] == strategy]
