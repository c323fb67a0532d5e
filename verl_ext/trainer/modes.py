"""Give `Trainer` each of veRL's modes: synchronous, and asynchronous with a shared or a separate sampler."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from omegaconf import DictConfig, OmegaConf
from verl.trainer.ppo.v1 import PPOTrainerSync
from verl.trainer.ppo.v1.trainer_colocate_async import PPOTrainerColocateAsync
from verl.trainer.ppo.v1.trainer_separate_async import PPOTrainerSeparateAsync

from verl_ext.compat import verl_patches
from verl_ext.rollout.dispatcher import Dispatcher
from verl_ext.rollout.runner import EpisodeRunner
from verl_ext.settings.sections import VisionConfig
from verl_ext.trainer.event_loops import BackgroundLoop, ForegroundLoop
from verl_ext.trainer.prefetch import Prefetch
from verl_ext.trainer.replay_buffer import EpisodeBuffer
from verl_ext.trainer.trainer import Trainer


class SyncTrainer(Trainer, PPOTrainerSync):
    """A step plays its cases, and then updates."""

    def train(self, runner: EpisodeRunner, dispatcher: Dispatcher) -> None:
        if self._progress.cases_in_play:
            self._run_logger.warn(
                "This run was asynchronous. It goes on in the order of the data, so a case that was late is left out "
                "of this epoch, and one that overtook it is played again."
            )
        for _ in range(self.global_steps):
            self._fetch_one_gen_batch()
        self._train(runner, ForegroundLoop(dispatcher))

    def prepare_step(self) -> dict[str, Any]:
        began = time.perf_counter()
        metrics: dict[str, Any] = super().prepare_step()
        self.timing_raw["gen"] = time.perf_counter() - began  # Episodes end in here, before veRL starts this timer.
        return metrics


class _AsyncTrainer(Trainer):
    """Cases are played ahead of the step that trains on them, and a step takes the oldest groups that have ended."""

    replay_buffer: EpisodeBuffer
    trainer_mode: str

    def __init__(self, config: DictConfig, *args: Any) -> None:
        super().__init__(config, *args)
        self._batches_ahead = config.trainer.v1[self.trainer_mode].num_warmup_batches
        # From here on, veRL reads this only to save the queue in checkpoints, with its patients' text, and to load
        # cases one by one, which would change their order. `Prefetch` has all that is needed to resume.
        self.trainer_mode = "sync"

    def _build_replay_buffer(self) -> EpisodeBuffer:
        sampler = self.config.trainer.v1.sampler
        staleness = sampler.max_off_policy_threshold, sampler.max_off_policy_strategy
        return EpisodeBuffer(self.trainer_mode, {}, *staleness, {})

    def train(self, runner: EpisodeRunner, dispatcher: Dispatcher) -> None:
        size, progress = self.config.data.train_batch_size, self._progress
        drawn = progress.step * size if progress.cases_drawn is None else progress.cases_drawn
        self._prefetch = Prefetch(
            lambda: list(self._fetch_one_gen_batch()["row"]), size, self._batches_ahead, drawn, progress.cases_in_play
        )
        self._loop = BackgroundLoop(dispatcher)
        with closing(self._loop):
            self._train(runner, self._loop)

    def on_train_begin(self) -> None:
        self.replay_buffer.connect(self.agent_loop_manager, self._loop.start, self._prefetch, self.global_steps)

    def prepare_step(self) -> dict[str, Any]:
        self.replay_buffer.top_up(self.global_steps, self.total_training_steps)
        return {}

    def _data_position(self) -> dict[str, Any]:
        return {"cases_drawn": self._prefetch.drawn, "cases_in_play": list(self._prefetch.in_play)}


class ColocatedTrainer(_AsyncTrainer, PPOTrainerColocateAsync):
    """The sampler pauses for each update, while judges and patients go on."""


class SeparateTrainer(_AsyncTrainer, PPOTrainerSeparateAsync):
    """The sampler has GPUs of its own, and pauses only to take new weights."""

    def __init__(self, config: DictConfig, *args: Any) -> None:
        verl_patches.silence_separate_trainer()
        key = "actor_rollout_ref.rollout.custom"  # The sampler is given this section of the config, and the model's.
        OmegaConf.update(config, key, {"vision_config": VisionConfig.of(config).model_dump()}, force_add=True)
        super().__init__(config, *args)
        # A batch's updates are taken in one go, as in the other modes, so that its advantages are computed together.
        self.parameter_sync_step = 1

    @property
    def policy_servers(self) -> list[Any]:
        started = hasattr(self, "standalone_server_manager")
        return list(self.standalone_server_manager.server_handles) if started else []

    def vital_actors(self) -> dict[str, Any]:
        replicas = self.standalone_server_manager.rollout_replicas if self.policy_servers else []
        workers = (worker for replica in replicas for worker in replica.workers if worker not in self.policy_servers)
        return super().vital_actors() | {f"The sampler's worker {rank}": each for rank, each in enumerate(workers)}

    @contextmanager
    def _gpus_to_itself(self) -> Iterator[None]:
        yield


TRAINERS = {"sync": SyncTrainer, "colocate_async": ColocatedTrainer, "separate_async": SeparateTrainer}
