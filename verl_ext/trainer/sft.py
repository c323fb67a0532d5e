"""One rank of an SFT run, on veRL's SFT trainer."""

import os
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist
from omegaconf import DictConfig, OmegaConf
from torch.utils.data import DataLoader, DistributedSampler
from verl.trainer import sft_trainer
from verl.utils.device import get_torch_device

from verl_ext.compat import tracking
from verl_ext.reporting.events import Events
from verl_ext.reporting.run_folder import METRICS, append_lines
from verl_ext.settings.sections import Seeing
from verl_ext.trainer import checkpoints, stopping
from verl_ext.trainer.savings import start_sharing
from verl_ext.trainer.tracking import Tracker
from verl_ext.trainer.workers import join_process_group


class _Trainer(sft_trainer.SFTTrainer):
    val_dataloader: DataLoader[Any] | None
    save_freq: int
    _usual_freq: int

    def __init__(self, config: DictConfig, run_dir: Path, seeing: Seeing, clock: stopping.SaveClock) -> None:
        self._run_dir, self._seeing, self._clock, self._stopping = run_dir, seeing, clock, False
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
        train_batch, self._usual_freq = self.training_client.train_batch, self.save_freq

        def train_and_decide(data: Any) -> Any:
            output = train_batch(data=data)
            self._stopping, due = map(bool, self.engine.over_ranks(int(stopping.requested()), int(self._clock.due)))
            self.save_freq = 1 if self._stopping or due else self._usual_freq  # veRL's loop reads it next.
            return output

        self.training_client.train_batch = train_and_decide

    def _build_ckpt_handler(self) -> None:
        super()._build_ckpt_handler()
        save = self.ckpt_handler.save_checkpoint

        def save_and_commit(step: int) -> None:
            save(step)
            if self.rank == 0:
                in_turn = step == self.total_training_steps or (self._usual_freq > 0 and step % self._usual_freq == 0)
                checkpoints.commit(self._run_dir, checkpoints.Progress(step, out_of_turn=not in_turn), self._keep_last)
            dist.barrier()  # The commit clears the folder into which the next checkpoint is saved.
            self._clock.saved()
            if self._stopping and step < self.total_training_steps:
                raise stopping.Stopped

        self.ckpt_handler.save_checkpoint = save_and_commit

    def _build_dataloader(self) -> None:
        super()._build_dataloader()
        if self.val_dataloader is not None:
            # veRL drops the last partial batch, which for a small file is the only one.
            sampler = DistributedSampler[Any](self.val_dataset, shuffle=False)
            self.val_dataloader = DataLoader(
                self.val_dataset, self.train_batch_size_per_dp, sampler=sampler, collate_fn=self.collate_fn
            )


class _StepLog(Tracker):
    def __init__(self, run_dir: Path, events: Events, done: int, **settings: Any) -> None:
        super().__init__(run_dir, done, **settings)
        self._file, self._events, self._last = run_dir / METRICS, events, time.perf_counter()

    def log(self, data: dict[str, Any], step: int, backend: Any = None) -> None:
        seconds, self._last = time.perf_counter() - self._last, time.perf_counter()
        if "val/loss" in data:
            self._events.send("validation", step=step, figures={"loss": data["val/loss"]})
        else:
            tokens = data["train/global_tokens"] / dist.get_world_size()
            data = data | {"timing_s/step": seconds, "perf/throughput": tokens / seconds}
            self._events.send("step", step=step, seconds=seconds, figures={"loss": data["train/loss"]})
        line = {
            name: value for name, value in data.items() if name.startswith(("train/", "val/", "timing_s/", "perf/"))
        }
        append_lines(self._file, [{"step": step, **line}])
        super().log(data, step, backend)


def run(config: DictConfig, events: Events) -> None:
    get_torch_device().set_device(int(os.environ["LOCAL_RANK"]))
    join_process_group()
    # The data set is given this section of the config, and no other.
    OmegaConf.update(config, "sft.data.run", {"env": config.env, "model": config.sft.model}, force_add=True)
    stopping.listen()
    run_dir = Path(config.run_dir)
    trainer = _Trainer(config.sft, run_dir, Seeing.of(config, sft=True), stopping.SaveClock(config.checkpoint_minutes))
    if config.savings.share_prefixes and (note := start_sharing(trainer.engine)):
        events.send("note", text=note)
    tracking.replace_in(sft_trainer, partial(_StepLog, run_dir, events, trainer.resume_global_step))
    events.send("ready")
    trainer.fit()
    dist.destroy_process_group()
