"""Settling the scoring models that a task's reward needs."""

from pathlib import Path
from typing import TYPE_CHECKING

from omegaconf import DictConfig, OmegaConf

from envs.core.errors import UserError
from envs.core.registry import env_class
from envs.report.settings import ReportConfig, Scorers
from verl_ext.scorers.weights import find_chexbert, find_radgraph
from verl_ext.settings.sections import section
from verl_ext.settings.tasks import task_sections

if TYPE_CHECKING:
    from verl_ext.settings.plan import Plan


def scorers_key(config: DictConfig) -> str | None:
    kinds = {key: env_class(str(own.name)).config_type for key, own in task_sections(config).items()}
    return next((f"{key}.scorers" for key, kind in kinds.items() if issubclass(kind, ReportConfig)), None)


def scoring_models(config: DictConfig, stage: str) -> Scorers | None:
    """None unless one with weights is chosen. SFT scores nothing."""
    if stage == "sft" or (key := scorers_key(config)) is None:
        return None
    chosen = section(config, key, Scorers)
    return chosen if chosen.models else None


def settle_scorers(plan: "Plan") -> None:
    """Afterwards the config names their files on this machine."""
    config = plan.config
    if (chosen := scoring_models(config, plan.stage)) is None:
        return
    if chosen.gpu and config.hardware != "gpu":
        raise UserError("env.scorers.gpu=true needs hardware=gpu.")
    own = OmegaConf.select(config, str(scorers_key(config)))
    if "radgraph" in chosen.models:
        own.radgraph.weights = str(find_radgraph(chosen.radgraph))
    if "chexbert" in chosen.models:
        own.chexbert = find_chexbert(chosen.chexbert).model_dump()
    plan.notes.append(f"Entities are read by {chosen.entities}, and pathologies by {chosen.pathologies}.")


def scorer_files(plan: "Plan") -> dict[str, Path]:
    """The weights in use, by their key."""
    if (chosen := scoring_models(plan.config, plan.stage)) is None:
        return {}
    files = {
        "radgraph": Path(chosen.radgraph.weights, chosen.radgraph.model_type, "weights.th"),
        "chexbert": Path(chosen.chexbert.weights),
    }
    return {f"{scorers_key(plan.config)}.{name}.weights": files[name] for name in chosen.models}
