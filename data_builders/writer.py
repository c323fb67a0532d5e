"""Write a data set as parquet files with a manifest. Every builder's output goes through here."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pyarrow as pa

from data_builders.dataset import FORMAT_VERSION, Dataset, Example, Turn
from data_builders.output import BUILDING, close_to_others, staging_folder
from data_builders.overlap import Overlap
from data_builders.overview import Overview
from data_builders.parquet_file import ParquetFile
from data_builders.pseudonyms import ensure_key
from data_builders.splits import SPLITS, Shares, assign, held_out
from envs.core.errors import UserError
from envs.core.imaging import IMAGE_TAG, ImageCase

LEFT_OUT = "training cases left out for repeating a held-out case"
_MANIFEST = "manifest.json"
_OUTPUTS = [f"{prefix}{split}.parquet" for prefix in ("", "sft_") for split in SPLITS]
_OUTPUTS += ["val_comparisons.parquet", "test_comparisons.parquet"]


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write(
    dataset: Dataset, output_dir: Path, shares: Shares, overview: Overview | None = None, allow_overlap: bool = False
) -> dict[str, Any]:
    """Write the RL and SFT files and return the manifest. An earlier build is replaced only once all are written.

    A training case that repeats a held-out one is left out, unless `allow_overlap`. Val and test are written whole.
    """
    _refuse_overwriting_others(output_dir, dataset.files)
    if not dataset.examples and dataset.image_store is not None:
        first = "".join(f" The first: {each['reason']}" for each in dataset.image_store.skipped[:1])
        raise UserError(f"No case is left to write.{first}")
    splits, overview = _divide(dataset, shares), overview or Overview()

    def placed() -> Iterator[tuple[Example, str]]:
        return ((each, each.split or splits[each.case.patient]) for each in dataset.examples)

    # The samples repeat themselves by design, and the cases of played episodes were divided when they were built.
    overlap = Overlap(dataset, () if dataset.synthetic or dataset.sft_only else placed())
    kept = (
        (each, split) for each, split in placed() if not overlap.note(each, split) or split != "train" or allow_overlap
    )
    try:
        with staging_folder(output_dir, BUILDING) as staging:
            rows = _write_files(dataset, kept, staging, overview)
            if overview.cases < len(dataset.examples) and "train.parquet" not in rows:
                copy = next(each for each in overlap.found if each["split"] == "train")
                raise UserError(
                    f"Every training case repeats a held-out one. {copy['case']} has the {copy['shares']} of "
                    f"{copy['with']}. To train on them all the same, add --allow_overlap."
                )
            manifest = _manifest(dataset, shares, rows, overview, overlap)
            (staging / _MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
            close_to_others(*staging.iterdir())
            for name in [*rows, _MANIFEST]:
                (staging / name).replace(output_dir / name)
        if not dataset.synthetic:
            ensure_key(output_dir / _MANIFEST)
        for stale in set(_OUTPUTS) - set(rows):
            (output_dir / stale).unlink(missing_ok=True)
    except (OSError, UnicodeEncodeError, OverflowError, pa.ArrowException) as error:
        raise UserError(f"Cannot write to {output_dir}: {error}") from error
    return manifest


def _write_files(
    dataset: Dataset, placed: Iterable[tuple[Example, str]], folder: Path, overview: Overview
) -> dict[str, int]:
    """Write the parquet files, and return the number of rows in each."""
    names = [f"{split}{suffix}.parquet" for suffix in ("", "_comparisons") for split in SPLITS]
    files = {name: ParquetFile(folder / name) for own in names for name in (own, f"sft_{own}")}
    for example, split in placed:
        name = f"{split}{example.file_suffix}.parquet"
        row = _row(dataset, example, split, files[f"sft_{name}" if dataset.sft_only else name].rows)
        if not dataset.sft_only:
            files[name].add(row)
        for dialogue in example.dialogues:
            if any(turn.train for turn in dialogue):
                files[f"sft_{name}"].add(_sft_row(dataset, row, dialogue))
        overview.add(example, split)
    filled = {name: file for name, file in files.items() if file.rows}
    for file in filled.values():
        file.finish()
    return {name: file.rows for name, file in filled.items()}


def _manifest(
    dataset: Dataset, shares: Shares, rows: dict[str, int], overview: Overview, overlap: Overlap
) -> dict[str, Any]:
    counts = {**dataset.counts, LEFT_OUT: len(dataset.examples) - overview.cases}
    manifest = {
        "format_version": FORMAT_VERSION,
        "source": dataset.source,
        "ability": dataset.ability,
        "credit": dataset.credit,
        "synthetic": dataset.synthetic,
        "inputs": {name: sha256(path) for path, name in _names(dataset.files).items()},
        "shares": asdict(shares),
        "cases": overview.cases,
        "rows": rows,
        "groups": dict(sorted(overview.groups.items())),
        "shared": overview.shared(),
        "counts": {reason: count for reason, count in sorted(counts.items()) if count},
    }
    if dataset.image_store is not None:
        manifest |= {"max_size": dataset.image_store.max_size, "skipped": dataset.image_store.skipped}
        manifest |= {"nearly_blank": dataset.image_store.nearly_blank, "similar_images": overlap.similar_images}
    return manifest | ({"overlap": overlap.found} if overlap.found else {})


def _names(inputs: list[Path]) -> dict[Path, str]:
    """Name each input by the end of its path, with as many folders as tell it from the others."""
    names, left, length = dict.fromkeys(inputs, ""), set(inputs), 0
    while left:
        length += 1
        names |= {path: str(Path(*path.parts[-length:])) for path in left}
        counts = Counter(names[path] for path in left)
        left = {path for path in left if counts[names[path]] > 1}
    return names


def _refuse_overwriting_others(output_dir: Path, inputs: list[Path]) -> None:
    present = [path for name in _OUTPUTS if (path := output_dir / name).exists()]
    read = {path.resolve() for path in inputs}
    for path in present:
        if path.resolve() in read or not (output_dir / _MANIFEST).exists():
            raise UserError(
                f"{path} is an input or was not built by MedRL, and would be lost. Use another --output_dir."
            )


def _divide(dataset: Dataset, shares: Shares) -> dict[str, str]:
    """Return each patient's split, and refuse cases that share an id."""
    ids, fixed, patients = set[int](), held_out(dataset.stated), set[str]()
    for example in dataset.examples:
        case = example.case
        if hash(case.id) in ids:
            raise UserError(
                f"Several cases have the id {case.id}. Give each its own; one patient's cases share `patient`."
            )
        ids.add(hash(case.id))
        patients.add(case.patient)
        if example.split:
            fixed[case.patient] = example.split
    del ids
    return assign(patients, fixed, shares)


def _row(dataset: Dataset, example: Example, split: str, index: int) -> dict[str, Any]:
    case = example.case
    images = case.images if isinstance(case, ImageCase) else ()
    return {
        "data_source": dataset.source,
        "ability": dataset.ability,
        **example.columns,
        "prompt": _tagged([{"role": each.role, "content": each.content} for each in example.prompt], len(images)),
        **({"images": images} if images else {}),
        "reward_model": {"style": dataset.reward_style, **(example.fields or case.task_fields())},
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
    dropped = () if dataset.sft_stores_case else ("prompt", "reward_model")
    messages = [{"role": turn.role, "content": turn.content, "train": turn.train} for turn in dialogue]
    kept = {name: value for name, value in row.items() if name not in dropped}
    return kept | {"messages": _tagged(messages, len(row.get("images", ())))}


def _tagged(messages: list[dict[str, Any]], images: int) -> list[dict[str, Any]]:
    if images:
        first = next(message for message in messages if message["role"] == "user")
        first["content"] = IMAGE_TAG * images + first["content"]
    return messages
