"""One rank of an SFT run, on veRL's SFT trainer."""

import os
import time
from pathlib import Path
from typing import Any

import torch.distributed as dist
from omegaconf import DictConfig, OmegaConf
from torch.utils.data import DataLoader, DistributedSampler
from verl.trainer.sft_trainer import SFTTrainer
from verl.utils.device import get_torch_device

from verl_ext.compat import sft_tracking
from verl_ext.reporting.events import Events
from verl_ext.reporting.run_folder import METRICS, append_lines
from verl_ext.settings.sections import Seeing
from verl_ext.trainer import checkpoints
from verl_ext.trainer.savings import start_sharing
from verl_ext.trainer.workers import join_process_group


class _Trainer(SFTTrainer):
    val_dataloader: DataLoader[Any] | None

    def __init__(self, config: DictConfig, run_dir: Path, seeing: Seeing) -> None:
        self._run_dir, self._seeing = run_dir, seeing
        progress = checkpoints.latest(run_dir) or checkpoints.Progress()
        checkpoints.point_verl_at(config.trainer, run_dir, progress.step)
        # veRL would prune before the new checkpoint is committed, and forget those of before a restart.
        self._keep_last, config.trainer.max_ckpt_to_keep = config.trainer.max_ckpt_to_keep, None
        super().__init__(config)
        if progress.step and progress.step % self.steps_per_epoch == 0:
            # The saved position is the end of an epoch, and veRL would spend the next epoch there.
            self._build_dataloader()
            self._build_ckpt_handler()

    def _init_engine(self) -> None:
        self.engine.seeing = self._seeing
        super()._init_engine()

    def _build_ckpt_handler(self) -> None:
        super()._build_ckpt_handler()
        save = self.ckpt_handler.save_checkpoint

        def save_and_commit(step: int) -> None:
            save(step)
            if self.rank == 0:
                checkpoints.commit(self._run_dir, checkpoints.Progress(step), self._keep_last)

        self.ckpt_handler.save_checkpoint = save_and_commit

    def _build_dataloader(self) -> None:
        super()._build_dataloader()
        if self.val_dataloader is not None:
            # veRL drops the last partial batch, which for a small file is the only one.
            sampler = DistributedSampler[Any](self.val_dataset, shuffle=False)
            self.val_dataloader = DataLoader(
                self.val_dataset, self.train_batch_size_per_dp, sampler=sampler, collate_fn=self.collate_fn
            )


class _StepLog:
    def __init__(self, run_dir: Path, events: Events) -> None:
        self._file, self._events, self._last = run_dir / METRICS, events, time.perf_counter()

    def __call__(self, metrics: dict[str, Any], step: int) -> None:
        seconds, self._last = time.perf_counter() - self._last, time.perf_counter()
        line = {name: value for name, value in metrics.items() if name.startswith(("train/", "val/"))}
        if "val/loss" in line:
            self._events.send("validation", step=step, figures={"loss": line["val/loss"]})
        else:
            line["timing_s/step"] = seconds
            self._events.send("step", step=step, seconds=seconds, figures={"loss": line["train/loss"]})
        append_lines(self._file, [{"step": step, **line}])


def run(config: DictConfig, events: Events) -> None:
    get_torch_device().set_device(int(os.environ["LOCAL_RANK"]))
    join_process_group()
    # The data set is given this section of the config, and no other.
    OmegaConf.update(config, "sft.data.run", {"env": config.env, "model": config.sft.model}, force_add=True)
    trainer = _Trainer(config.sft, Path(config.run_dir), Seeing.of(config, sft=True))
    if config.savings.share_prefixes and (note := start_sharing(trainer.engine)):
        events.send("note", text=note)
    sft_tracking.listen(_StepLog(Path(config.run_dir), events))
    events.send("ready")
    trainer.fit()
    dist.destroy_process_group()
