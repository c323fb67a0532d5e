"""The local folder of a model's name. Only the command's own process ever talks to the Hugging Face hub."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from envs.core.errors import UserError
from verl_ext.models.families import family_of, stored_settings

ORIGIN = "medrl.json"
"""The file in an exported model that names the base model that it was trained from."""

_NEEDED = ["*.json", "*.safetensors", "*.txt", "*.model", "*.jinja", "*.py"]
_EXPORTS_FOR_OTHER_RUNTIMES = ["*/*"]


def local_folder(name: str) -> Path:
    path = Path(name).expanduser()
    if (path / "run.json").exists() or any(path.glob("**/fsdp_config.json") if path.is_dir() else ()):
        raise UserError(
            f"The model {name} is a run or a checkpoint. Run `medrl export {name} OUT_DIR` and use OUT_DIR."
        )
    if not path.exists() and (name.startswith((".", "/", "~")) or name.count("/") > 1):
        raise UserError(f"There is no model folder {name}.")
    folder = path.resolve() if path.exists() else _fetch(name)
    if problem := _file_problem(folder):
        raise UserError(f"The model {name} will not load: {problem}.")
    return folder


def base_model(name: str) -> str:
    """Return the base model that MedRL trained this one from, or the model itself if MedRL did not export it."""
    folder = local_folder(name)
    return str(origin_of(folder).get("base_model", folder if Path(name).expanduser().exists() else name))


def origin_of(folder: Path | str) -> dict[str, Any]:
    """Return what an export says of its training. It is empty for a model that MedRL did not export."""
    return dict(stored_settings(folder, ORIGIN))


def description_folder(model: str) -> Path:
    """Return the folder with a model's config and tokenizer. A checkpoint keeps them beside its weights."""
    return inner if (inner := Path(model, "huggingface")).is_dir() else Path(model)


def weight_shapes(folder: Path | str) -> dict[str, list[int]]:
    """Return the shape of each stored weight, by its name. Only the files' headers are read."""
    shapes: dict[str, list[int]] = {}
    for file in Path(folder).glob("model*.safetensors"):
        with safe_open(file, "np") as weights:
            shapes |= {name: weights.get_slice(name).get_shape() for name in weights.keys()}  # noqa: SIM118
    return shapes


def language_shapes(folder: Path | str) -> list[list[int]]:
    """Return the shapes of the weights that belong to no vision tower."""
    try:
        towers = set(family.tower) if (family := family_of(folder)) else set()
        return [shape for name, shape in weight_shapes(folder).items() if not towers & set(name.split("."))]
    except (ValueError, SafetensorError) as error:
        raise UserError(f"The model {folder} will not load: {error}") from error


def _file_problem(folder: Path) -> str | None:
    if not (folder / "config.json").is_file():
        return "it has no config.json"
    index = folder / "model.safetensors.index.json"
    if index.exists():
        try:
            shards = set(json.loads(index.read_text())["weight_map"].values())
        except (ValueError, KeyError):
            return f"{index.name} is damaged"
        return next((f"{shard} is missing" for shard in sorted(shards) if not (folder / shard).exists()), None)
    return None if (folder / "model.safetensors").exists() else "it has no weights in the safetensors format"


def _fetch(name: str) -> Path:
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(name, "tokenizer.json")
        if isinstance(cached, str) and not _file_problem(Path(cached).parent):
            return Path(cached).parent
        return Path(snapshot_download(name, allow_patterns=_NEEDED, ignore_patterns=_EXPORTS_FOR_OTHER_RUNTIMES))
    except Exception as error:  # The hub client raises its own errors, httpx's and OSError alike.
        raise _download_error(name, error) from error


def tokenizer_file(name: str) -> Path:
    """Return the path of a model's tokenizer.json. For a model on the hub, download that file alone."""
    from huggingface_hub import hf_hub_download

    if Path(name).expanduser().is_dir():
        return Path(name).expanduser() / "tokenizer.json"
    try:
        return Path(hf_hub_download(name, "tokenizer.json"))
    except Exception as error:
        raise _download_error(name, error) from error


def _download_error(name: str, error: Exception) -> UserError:
    from huggingface_hub.errors import GatedRepoError

    if isinstance(error, GatedRepoError):
        return UserError(
            f"The model {name} is gated. Accept its terms on its page at the Hugging Face hub, and then run "
            "`hf auth login` or export HF_TOKEN."
        )
    if getattr(getattr(error, "response", None), "status_code", None) in (401, 403):
        return UserError(
            f"The model {name} is no folder, and the hub refused it. Check the name. If it is gated or private, accept "
            "its terms on its page, and run `hf auth login` or export HF_TOKEN."
        )
    cause = str(error).strip().splitlines()[0] if str(error).strip() else type(error).__name__
    return UserError(f"The model {name} is no folder, and the hub did not give it: {cause}")
