"""The training patients who are kept out of SFT, so that RL gets cases that the warm start has not seen."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from data_builders.dataset import Dataset, Example
from data_builders.images.store import near_identical_links
from data_builders.splits import Shares, joined
from envs.core.episode import derive_seed
from envs.core.errors import UserError

RL_TRAIN, SFT_RL_TRAIN = "rl_train.parquet", "sft_rl_train.parquet"
"""The files of the cases that are kept out of sft_train.parquet, and of their dialogues."""


def draw_rl_patients(dataset: Dataset, train: Iterable[Example], shares: Shares) -> set[str]:
    """Return the share of these examples' patients that is for RL alone, whatever their order.

    Patients whose cases are twins or copies are drawn together.
    """
    if not shares.rl:
        return set()
    if dataset.sft_only:
        raise UserError(
            "--rl_share needs RL files, and this source writes none. Give it to the `medrl data` that builds the "
            "cases, and play that train.parquet."
        )
    patients = set[str]()
    names = joined(list(_links(dataset, train, patients)))
    sizes = Counter(names.get(patient, patient) for patient in patients)
    drawn, missing = set[str](), round(shares.rl * len(patients))
    for name in sorted(sizes, key=lambda name: derive_seed("rl", shares.seed, name)):
        if sizes[name] < 2 * missing:  # A larger group would overshoot by more than is missing.
            drawn.add(name)
            missing -= sizes[name]
    if patients and len(drawn) in (0, len(sizes)):
        linked = f", who count as {len(sizes)} since they have twins or copies" * (len(sizes) < len(patients))
        raise UserError(
            f"--rl_share {shares.rl:g} leaves no case for {'SFT' if drawn else 'RL'}: train has {len(patients)} "
            f"patient(s){linked}. {'Lower' if drawn else 'Raise'} it, or add cases."
        )
    return {patient for patient in patients if names.get(patient, patient) in drawn}


def _links(dataset: Dataset, examples: Iterable[Example], patients: set[str]) -> Iterator[list[str]]:
    """Yield the patients whose cases are twins or copies, and add every patient to `patients`."""
    first: dict[int, str] = {}
    shown: dict[bytes, str] = {}
    for example in examples:
        patients.add(patient := example.case.patient)
        for key in example.copy_keys(dataset.texts_recur):
            if (other := first.setdefault(hash(key), patient)) != patient:
                yield [other, patient]
        shown |= {image.hashes: patient for image in example.stored_images if image.hashes}
    yield from near_identical_links(shown)


def require_both_sides(dataset: Dataset, shares: Shares, rows: Mapping[str, int]) -> None:
    """Refuse a build that is to keep cases out of SFT, if its files leave SFT or RL with none."""
    if not (shares.rl or rows.keys() & {RL_TRAIN, SFT_RL_TRAIN}):
        return
    if not dataset.sft_only and "train.parquet" not in rows:
        raise UserError("--rl_share divides the training cases, and there are none. Leave it out.")
    if not rows.keys() & {"sft_train.parquet", SFT_RL_TRAIN}:
        raise UserError("--rl_share keeps cases out of SFT, and no training case has an SFT dialogue. Leave it out.")
    if "sft_train.parquet" not in rows:
        raise UserError("Every training case with an SFT dialogue is kept for RL. Lower --rl_share, or add cases.")
    if not dataset.sft_only and RL_TRAIN not in rows:
        raise UserError(f"--rl_share {shares.rl:g} leaves no case for RL. Raise it, or add cases.")


def rl_part(file: Path) -> Path | None:
    """Return the rl_train.parquet that was built with this file, if it is a train.parquet and has one."""
    return _built_beside(file, "train.parquet", RL_TRAIN)


def whole_training_files(files: Iterable[str]) -> list[str]:
    """Replace each rl_train.parquet by the train.parquet of its build, on which baselines are fitted."""
    return list(dict.fromkeys(str(_built_beside(Path(file), RL_TRAIN, "train.parquet") or file) for file in files))


def _built_beside(file: Path, own: str, wanted: str) -> Path | None:
    other = file.parent / wanted
    return other if file.name == own and {own, wanted} <= built_files(file.parent) and other.exists() else None


def built_files(folder: Path) -> set[str]:
    """Return the names of the files that the manifest in a folder lists."""
    try:
        return set(json.loads((folder / "manifest.json").read_text())["rows"])
    except (OSError, ValueError, KeyError, TypeError):
        return set()
