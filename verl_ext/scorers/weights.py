"""The scorers' files on this machine, found by a hub name or a folder. Only the command itself talks to the hub."""

import importlib.util
import json
import tarfile
import tempfile
import zlib
from pathlib import Path
from typing import Any

from envs.core.episode import derive_seed
from envs.core.errors import UserError
from envs.report.env import CheXbert, RadGraph
from verl_ext.models.hub import local_folder

_CHEXBERT = "chexbert.pth"
_WITHOUT_WEIGHTS = ["config.json", "tokenizer*.json", "special_tokens_map.json", "vocab.txt"]


def fetch_entailment(config: Any) -> tuple[dict[str, Any], dict[str, Path]]:
    key = "scorers.entailment.model"
    try:
        folder = local_folder(config.scorers.entailment.model)
    except UserError as error:
        raise UserError(
            f"References that are sentences are graded by a model of entailment. {error} Download it on another "
            f"machine, and set env.{key} to its folder."
        ) from error
    return {key: str(folder)}, {key: min(folder.glob("*.safetensors"))}


def fetch_report_scorers(config: Any) -> tuple[dict[str, Any], dict[str, Path]]:
    settings, files, chosen = dict[str, Any](), {}, config.scorers
    if "radgraph" in chosen.models:
        settings["scorers.radgraph.weights"] = str(folder := _find_radgraph(chosen.radgraph))
        files["scorers.radgraph.weights"] = folder / chosen.radgraph.model_type / "weights.th"
    if "chexbert" in chosen.models:
        settings["scorers.chexbert"] = (found := _find_chexbert(chosen.chexbert)).model_dump()
        files["scorers.chexbert.weights"] = Path(found.weights)
    return settings, files


def _find_radgraph(chosen: RadGraph) -> Path:
    """Return the folder that holds MODEL_TYPE/. Given that, the package downloads nothing."""
    key, kind = "env.scorers.radgraph.weights", chosen.model_type
    if importlib.util.find_spec("radgraph") is None:
        raise UserError(
            'env.scorers.entities=radgraph needs its package. Run `pip install ".[radgraph]"` in the checkout.'
        )
    folder = Path(chosen.weights).expanduser().resolve()
    if folder.name == kind and (folder / "config.json").is_file():
        folder = folder.parent
    if not (folder / kind).is_dir():
        folder = _unpacked(_file(chosen.weights, f"{kind}.tar.gz", key), kind)
    for name in ("config.json", "weights.th", "vocabulary"):
        if not (folder / kind / name).exists():
            raise UserError(f"{key}: {folder / kind} has no {name}. Unpack all of {kind}.tar.gz there.")
    described = folder / kind / "config.json"
    try:
        bert = json.loads(described.read_text())["dataset_reader"]["token_indexers"]["bert"]["model_name"]
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{key}: {described} is not RadGraph's config: {error!r}") from error
    _tokenizer_folder(bert, f"Put a folder with its config and tokenizer as both model_names in {described}")
    return folder


def _find_chexbert(chosen: CheXbert) -> CheXbert:
    weights = _file(chosen.weights, _CHEXBERT, "env.scorers.chexbert.weights")
    bert = _tokenizer_folder(chosen.bert, "Set env.scorers.chexbert.bert to a folder with its config and tokenizer")
    return CheXbert(weights=str(weights), bert=str(bert))


def _file(where: str, name: str, key: str) -> Path:
    path = Path(where).expanduser()
    if path.exists() or where.startswith((".", "/", "~")) or where.count("/") != 1:
        file = path / name if path.is_dir() else path
        if not file.is_file():
            raise UserError(f"{key}: there is no {file}.")
        return file.resolve()
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(where, name))
    except Exception as error:  # The hub client raises its own errors, httpx's and OSError alike.
        raise UserError(
            f"{key}: {where} is no folder, and the hub did not give its {name}: {_first_line(error)} Log in with "
            f"`hf auth login`, or get the file yourself and set {key} to its folder."
        ) from error


def _tokenizer_folder(name: str, fix: str) -> Path:
    if (path := Path(name).expanduser()).is_dir():
        return path.resolve()
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=_WITHOUT_WEIGHTS))
    except Exception as error:
        raise UserError(f"A scorer needs {name}, and the hub did not give it: {_first_line(error)} {fix}.") from error


def _unpacked(archive: Path, kind: str) -> Path:
    """Unpack an archive into the hub's asset cache, and return the folder. It appears whole, or not at all."""
    from huggingface_hub import cached_assets_path

    version = derive_seed(str(archive), archive.stat().st_size, archive.stat().st_mtime_ns)
    try:
        folder = Path(cached_assets_path("medrl", "scorers", f"{version:x}"))
        if not (folder / kind).is_dir():
            with tempfile.TemporaryDirectory(dir=folder) as staging, tarfile.open(archive) as packed:
                packed.extractall(Path(staging, kind), filter="data")
                if not (folder / kind).is_dir():
                    Path(staging, kind).rename(folder / kind)
    except (tarfile.TarError, OSError, EOFError, zlib.error) as error:
        raise UserError(f"Cannot unpack {archive}: {_first_line(error)} If it is damaged, get it again.") from error
    return folder


def _first_line(error: Exception) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".:") + "."
