"""The one writer of data sets."""

import hashlib
import json
import tempfile
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from data_builders.dataset import FORMAT_VERSION, Dataset, Example
from data_builders.splits import SPLITS, Shares, assign
from envs.core.errors import UserError

_MANIFEST = "manifest.json"
_OUTPUTS = [f"{prefix}{split}.parquet" for prefix in ("", "sft_") for split in SPLITS]


def sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def write(dataset: Dataset, output_dir: Path, shares: Shares) -> dict[str, Any]:
    """Write the RL and SFT files and return the manifest. An earlier build is replaced only once all are written."""
    _refuse_overwriting_others(output_dir, dataset.files)
    by_split = _divide(dataset.examples, shares)
    files: dict[str, list[dict[str, Any]]] = {}
    for split, examples in by_split.items():
        rows = [_row(dataset, example, split, index) for index, example in enumerate(examples)]
        files[f"{split}.parquet"] = rows
        files[f"sft_{split}.parquet"] = [
            {name: row[name] for name in ("data_source", "ability", "extra_info")}
            | {"messages": [asdict(turn) for turn in dialogue]}
            for example, row in zip(examples, rows, strict=True)
            for dialogue in example.dialogues
            if any(turn.train for turn in dialogue)
        ]
    files = {name: rows for name, rows in files.items() if rows}
    manifest = {
        "format_version": FORMAT_VERSION,
        "source": dataset.source,
        "ability": dataset.ability,
        "credit": dataset.credit,
        "synthetic": dataset.synthetic,
        "inputs": {path.name: sha256(path) for path in dataset.files},
        "shares": asdict(shares),
        "cases": len(dataset.examples),
        "rows": {name: len(rows) for name, rows in files.items()},
        "counts": {reason: count for reason, count in sorted(dataset.counts.items()) if count},
    }
    try:
        output_dir.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=output_dir, prefix=".building-") as staging:
            for name, rows in files.items():
                pq.write_table(pa.Table.from_pylist(rows), Path(staging, name))
            Path(staging, _MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
            for name in [*files, _MANIFEST]:
                Path(staging, name).replace(output_dir / name)
        for stale in set(_OUTPUTS) - set(files):
            (output_dir / stale).unlink(missing_ok=True)
    except (OSError, UnicodeEncodeError) as error:
        raise UserError(f"Cannot write to {output_dir}: {error}") from error
    return manifest


def _refuse_overwriting_others(output_dir: Path, inputs: list[Path]) -> None:
    present = [path for name in _OUTPUTS if (path := output_dir / name).exists()]
    read = {path.resolve() for path in inputs}
    for path in present:
        if path.resolve() in read or not (output_dir / _MANIFEST).exists():
            raise UserError(
                f"{path} is an input or was not built by MedRL, and would be lost. Use another --output_dir."
            )


def _divide(examples: list[Example], shares: Shares) -> dict[str, list[Example]]:
    twice = [name for name, count in Counter(example.case.id for example in examples).items() if count > 1]
    if twice:
        raise UserError(
            f"Several cases have the id {twice[0]}. Give each its own; one patient's cases share `patient`."
        )
    fixed = {example.case.patient: example.split for example in examples if example.split}
    splits = assign((example.case.patient for example in examples), fixed, shares)
    return {split: [example for example in examples if splits[example.case.patient] == split] for split in SPLITS}


def _row(dataset: Dataset, example: Example, split: str, index: int) -> dict[str, Any]:
    case = example.case
    return {
        "data_source": dataset.source,
        "ability": dataset.ability,
        "prompt": [{"role": message.role, "content": message.content} for message in example.prompt],
        "reward_model": {"style": "rule", **case.task_fields()},
        "extra_info": {
            "format_version": FORMAT_VERSION,
            "split": split,
            "index": index,
            "sample_id": case.id,
            "patient": case.patient,
            "group": case.group,
        },
    }
