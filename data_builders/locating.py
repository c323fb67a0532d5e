"""The finding of a data set's files: in the folder that it came in, or by a download from its authors' repository."""

import http.client
import os
import shutil
import urllib.request
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from envs.core.errors import UserError

_DEPTH = 3

MIRROR_VARIABLE = "MEDRL_DOWNLOAD_MIRROR"
_GITHUB = "https://raw.githubusercontent.com"
_TIMEOUT_SECONDS = 60

_CC_BY = "CC BY 4.0 (creativecommons.org/licenses/by/4.0), which asks you to credit its makers"


def look_for(folder: Path, patterns: Sequence[str]) -> Path | None:
    """Return the shallowest file that matches. Ties go to the first pattern, then to the last (newest) name."""
    level = [folder]
    for depth in range(_DEPTH + 1):
        for pattern in patterns:
            if found := sorted(file for each in level for file in each.glob(pattern)):
                return found[-1]
        level = [inner for each in level for inner in each.glob("*/")] if depth < _DEPTH else []
    return None


def require(path: Path, patterns: Sequence[str]) -> Path:
    """Return `path` if it is a file, or else the file in it that matches a pattern. Finding none is an error."""
    if not path.exists():
        raise UserError(f"There is no file or folder {path}.")
    found = path if path.is_file() else look_for(path, patterns)
    if found is None:
        raise UserError(f"{path} holds no {' or '.join(patterns)}.")
    return found


@dataclass(frozen=True)
class Origin:
    repository: str
    commit: str
    files: tuple[str, ...]
    licence: str


ORIGINS = {
    "medec": Origin(
        "abachaa/MEDEC",
        "49c59dcba43a7af8717590a405b11a57f42b04df",
        (
            "MEDEC-MS/MEDEC-Full-TrainingSet-with-ErrorType.csv",
            "MEDEC-MS/MEDEC-MS-ValidationSet-with-GroundTruth-and-ErrorType.csv",
            "MEDEC-MS/MEDEC-MS-TestSet-with-GroundTruth-and-ErrorType.csv",
        ),
        f"{_CC_BY}. These are the MS sets; the UW sets need an agreement",
    ),
    "agentclinic": Origin(
        "SamuelSchmidgall/AgentClinic",
        "07f869a329681e32eca0bdf221041dba5cfbe9b8",
        ("agentclinic_medqa_extended.jsonl",),
        "MIT (LICENSE.txt in that repository)",
    ),
    "mediq": Origin(
        "stellalisy/mediQ", "63acb4ccbbc082a3a7895b79d27f51204f6f9aa7", ("data/all_craft_md.jsonl",), _CC_BY
    ),
}


def download(origin: Origin, output_dir: Path) -> Path:
    """Download what is missing, and return the one file or the folder of several. No partial file is ever kept."""
    folder = output_dir / f"download-{origin.commit[:7]}"
    root = os.environ.get(MIRROR_VARIABLE, _GITHUB).rstrip("/")
    targets = [folder / Path(name).name for name in origin.files]
    for name, target in zip(origin.files, targets, strict=True):
        if not target.exists():
            _fetch(f"{root}/{origin.repository}/{origin.commit}/{name}", target)
    return targets[0] if len(targets) == 1 else folder


def _fetch(url: str, target: Path) -> None:
    partial = target.with_name(f".{target.name}.partial")
    try:
        with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as answer:
            target.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                shutil.copyfileobj(answer, file)
            if int(answer.headers.get("Content-Length") or 0) > partial.stat().st_size:
                raise OSError("the connection ended early")
        partial.replace(target)
    except (OSError, ValueError, http.client.HTTPException) as error:
        if partial.is_file():
            partial.unlink()
        raise UserError(f"Cannot download {url}: {error}. Fetch it in another way, and give --data_path.") from error
