"""Extend veRL's asynchronous replay buffer: it starts episodes, takes each group as it ends, and keeps its records."""

import heapq
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from itertools import groupby
from typing import Any

import transfer_queue as tq
from transfer_queue import KVBatchMeta
from verl.trainer.ppo.v1.replay_buffer import ReplayBufferAsync

from envs.core.record import Record
from verl_ext.trainer import stopping
from verl_ext.trainer.agent_loop import AgentLoop, Played, enqueue, nothing_to_train_on
from verl_ext.trainer.prefetch import Draw, Prefetch

STALE = "dropped_as_stale"
"""This field marks the log line of an episode that ended too late to be trained on."""


class EpisodeBuffer(ReplayBufferAsync):
    """veRL's rules decide which groups a step takes, and which are too stale. Only the trainer's thread calls this."""

    def connect(
        self, agent_loop: AgentLoop, start: Callable[[Any], Future[Played]], prefetch: Prefetch, step: int
    ) -> None:
        """Begin at `step`, with what an earlier run had in play. `start` runs a coroutine in the background."""
        self._agent_loop, self._start, self._prefetch, self._step = agent_loop, start, prefetch, step
        self._running: dict[Future[Played], list[str]] = {}
        self._draws: dict[str, Draw] = {}
        self._records: dict[str, tuple[list[Record], list[Record]]] = {}
        """Each finished case has its group's records here, and those of groups that were redrawn for it."""
        self._stale: list[Record] = []
        self._unlogged: list[int] = []
        self.refill_fn = lambda count: self._submit(prefetch.draw(count))
        self._submit(list(prefetch.in_play.values()))

    def top_up(self, step: int, last_step: int) -> None:
        """Start as many cases as this step and those ahead need. None is drawn for a step beyond the last."""
        self._step = step
        self._submit(self._prefetch.draw(self._prefetch.missing(last_step - step)))

    def _started_in(self, draw: Draw) -> int:
        """Return the step from which a case's staleness counts.

        `wait` keeps its bound only if no more than a batch falls due in one step. So the cases that a run starts all
        at once count as if it had been running before.
        """
        if self.max_off_policy_strategy == "drop":
            return self._step
        return min(self._step, self._prefetch.usual_start(draw))

    def _submit(self, draws: Sequence[Draw]) -> None:
        if not draws:
            return
        uids = {draw.number: str(uuid.uuid4()) for draw in draws}
        tags = [{"is_prompt": True, "status": "running", "global_steps": self._started_in(draw)} for draw in draws]
        tq.kv_batch_put(keys=list(uids.values()), partition_id="train", tags=tags)
        self._draws |= {uids[draw.number]: draw for draw in draws}
        loop = self._agent_loop
        # Flat groups are redrawn for a batch as a whole. Otherwise no case waits for another.
        for _, same in groupby(draws, lambda draw: draw.step if loop.redraw else draw.number):
            part = list(same)
            cases = [loop.env.case_of(draw.row) for draw in part]
            self._running[self._start(loop.play(cases, part[0].step, part[0].position))] = [
                uids[draw.number] for draw in part
            ]

    def sample(self, global_steps: int, partition_id: str, batch_size: int) -> tuple[KVBatchMeta, dict[str, Any]]:
        batch, metrics = super().sample(global_steps, partition_id, batch_size)
        if not batch.keys:
            raise nothing_to_train_on(global_steps)
        return batch, metrics

    def _sync_metadata_from_transfer_queue(self) -> None:
        uids, groups = [], []
        for future in [each for each in self._running if each.done()]:
            own, played = self._running.pop(future), future.result()
            dropped = [record for group in played.dropped for record in group]
            for uid, group in zip(own, played.groups, strict=True):
                self._records[uid] = group, dropped if uid == own[-1] else []
            uids += own
            groups += played.groups
        if uids:
            enqueue(uids, [self._draws[uid].number for uid in uids], groups, self._step)
        super()._sync_metadata_from_transfer_queue()

    def _wait_for_next_poll(self, partition_id: str, last_debug_time: float) -> float:
        """Wait until a group ends. veRL would sleep for two seconds, and could not be stopped."""
        while not stopping.requested():
            if wait(self._running, stopping.POLL_SECONDS, FIRST_COMPLETED).done:
                return last_debug_time
        raise stopping.Stopped

    def _sampleable_terminal_keys(self, partition_id: str, eviction_reasons: Any) -> set[str]:
        """Let a group with failed or void episodes overtake no other. They end early, and would fill a step."""
        oldest = set(heapq.nsmallest(self._prefetch.batch_size, self._draws, lambda uid: self._draws[uid].number))
        ended = super()._sampleable_terminal_keys(partition_id, eviction_reasons)
        return {uid for uid in ended if uid in oldest or all(each.status == "scored" for each in self._records[uid][0])}

    def _select_prompt_uids(self, partition_id: str, sampleable_keys: set[str], batch_size: int) -> Any:
        """Break veRL's ties by the order of the data, and not by chance."""
        in_order = sorted(sampleable_keys, key=lambda uid: self._draws[uid].number)
        return super()._select_prompt_uids(partition_id, in_order, batch_size)

    def _clear_groups(self, partition_id: str, uids: set[str]) -> None:
        super()._clear_groups(partition_id, uids)
        stale, redrawn = self._take(uids)
        for record in stale:
            record.episode.log(**{STALE: True})
        self._stale += stale + redrawn

    def _materialize_batch(self, partition_id: str, selected_prompt_uids: list[str], *more: Any) -> KVBatchMeta:
        trained, redrawn = self._take(selected_prompt_uids)
        stale, self._stale = self._stale, []
        self._agent_loop.on_played(trained + redrawn + stale)
        while self._unlogged:  # A dropped case counts as in play until now, or a stop would leave no trace of it.
            del self._prefetch.in_play[self._unlogged.pop()]
        return super()._materialize_batch(partition_id, selected_prompt_uids, *more)

    def _take(self, uids: Sequence[str] | set[str]) -> tuple[list[Record], list[Record]]:
        """Forget these cases, and return their records in the order of the data."""
        own, redrawn = [], []
        for uid in sorted(uids, key=lambda uid: self._draws[uid].number):
            self._unlogged.append(self._draws.pop(uid).number)
            group, dropped = self._records.pop(uid)
            own += group
            redrawn += dropped
        return own, redrawn
