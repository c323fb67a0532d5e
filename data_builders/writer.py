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

from data_builders.dataset import FORMAT_VERSION, Dataset, Example, Turn
from data_builders.splits import SPLITS, Shares, assign
from envs.core.errors import UserError
from envs.core.imaging import IMAGE_TAG, ImageCase

_MANIFEST = "manifest.json"
_OUTPUTS = [f"{prefix}{split}.parquet" for prefix in ("", "sft_") for split in SPLITS]
_OUTPUTS += ["val_comparisons.parquet", "test_comparisons.parquet"]
_IMAGES = pa.field("images", pa.list_(pa.struct({"bytes": pa.binary(), "path": pa.string()})))
_ROW_GROUP_BYTES = 4 * 2**20


def sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def write(dataset: Dataset, output_dir: Path, shares: Shares) -> dict[str, Any]:
    """Write the RL and SFT files and return the manifest. An earlier build is replaced only once all are written."""
    _refuse_overwriting_others(output_dir, dataset.files)
    if not dataset.examples and dataset.gallery is not None:
        first = "".join(f" The first: {each['reason']}" for each in dataset.gallery.skipped[:1])
        raise UserError(f"No case is left to write.{first}")
    files: dict[str, list[dict[str, Any]]] = {}
    for (split, suffix), examples in _divide(dataset.examples, shares).items():
        rows = [_row(dataset, example, split, index) for index, example in enumerate(examples)]
        files[f"{split}{suffix}.parquet"] = rows
        files[f"sft_{split}{suffix}.parquet"] = [
            _sft_row(dataset, row, dialogue)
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
        "inputs": {_name(path, dataset.files): sha256(path) for path in dataset.files},
        "shares": asdict(shares),
        "cases": len(dataset.examples),
        "rows": {name: len(rows) for name, rows in files.items()},
        "counts": {reason: count for reason, count in sorted(dataset.counts.items()) if count},
    }
    if dataset.gallery is not None:
        manifest |= {"max_size": dataset.gallery.max_size, "skipped": dataset.gallery.skipped}
    try:
        output_dir.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=output_dir, prefix=".building-") as staging:
            for name, rows in files.items():
                _write_parquet(rows, Path(staging, name))
            Path(staging, _MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
            for name in [*files, _MANIFEST]:
                Path(staging, name).replace(output_dir / name)
        for stale in set(_OUTPUTS) - set(files):
            (output_dir / stale).unlink(missing_ok=True)
    except (OSError, UnicodeEncodeError) as error:
        raise UserError(f"Cannot write to {output_dir}: {error}") from error
    return manifest


def _name(path: Path, inputs: list[Path]) -> str:
    alike = any(other.name == path.name and other != path for other in inputs)
    return f"{path.parent.name}/{path.name}" if alike else path.name


def _refuse_overwriting_others(output_dir: Path, inputs: list[Path]) -> None:
    present = [path for name in _OUTPUTS if (path := output_dir / name).exists()]
    read = {path.resolve() for path in inputs}
    for path in present:
        if path.resolve() in read or not (output_dir / _MANIFEST).exists():
            raise UserError(
                f"{path} is an input or was not built by MedRL, and would be lost. Use another --output_dir."
            )


def _divide(examples: list[Example], shares: Shares) -> dict[tuple[str, str], list[Example]]:
    """By split and file suffix."""
    twice = [name for name, count in Counter(example.case.id for example in examples).items() if count > 1]
    if twice:
        raise UserError(
            f"Several cases have the id {twice[0]}. Give each its own; one patient's cases share `patient`."
        )
    fixed = {example.case.patient: example.split for example in examples if example.split}
    splits = assign((example.case.patient for example in examples), fixed, shares)
    files: dict[tuple[str, str], list[Example]] = {(split, ""): [] for split in SPLITS}
    for example in examples:
        files.setdefault((example.split or splits[example.case.patient], example.file_suffix), []).append(example)
    return files


def _row(dataset: Dataset, example: Example, split: str, index: int) -> dict[str, Any]:
    case = example.case
    images = case.images if isinstance(case, ImageCase) else ()
    return {
        "data_source": dataset.source,
        "ability": dataset.ability,
        **example.columns,
        "prompt": _tagged([{"role": each.role, "content": each.content} for each in example.prompt], len(images)),
        **({"images": images} if images else {}),
        "reward_model": {"style": dataset.reward_style, **case.task_fields()},
        "extra_info": {
            "format_version": FORMAT_VERSION,
            "split": split,
            "index": index,
            "sample_id": case.id,
            "patient": case.patient,
            "group": case.group,
            **example.info,
        },
    }


def _sft_row(dataset: Dataset, row: dict[str, Any], dialogue: list[Turn]) -> dict[str, Any]:
    dropped = () if dataset.teaches_from_case else ("prompt", "reward_model")
    messages = _tagged(
        [{"role": turn.role, "content": turn.content, "train": turn.train} for turn in dialogue],
        len(row.get("images", ())),
    )
    return {name: value for name, value in row.items() if name not in dropped} | {"messages": messages}


def _tagged(messages: list[dict[str, Any]], images: int) -> list[dict[str, Any]]:
    if images:
        first = next(message for message in messages if message["role"] == "user")
        first["content"] = IMAGE_TAG * images + first["content"]
    return messages


def _write_parquet(rows: list[dict[str, Any]], file: Path) -> None:
    """Images are fetched for a few rows at a time. A run reads a whole row group for one image, so these are small."""
    table = pa.Table.from_pylist([{name: value for name, value in row.items() if name != "images"} for row in rows])
    if "images" not in rows[0]:
        pq.write_table(table, file)
        return
    schema = table.schema.append(_IMAGES)
    with pq.ParquetWriter(file, schema, write_statistics=False, use_dictionary=False) as writer:
        cells: list[list[dict[str, Any]]] = []
        size = 0
        for done, row in enumerate(rows, 1):
            cells.append([{"bytes": picture.read(), "path": None} for picture in row["images"]])
            size += sum(len(image["bytes"]) for image in cells[-1])
            if size >= _ROW_GROUP_BYTES or done == len(rows):
                group = table.slice(done - len(cells), len(cells))
                writer.write_table(group.append_column(_IMAGES, pa.array(cells, _IMAGES.type)))
                cells, size = [], 0
