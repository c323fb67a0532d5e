"""Play the episodes of a batch of cases for veRL's trainer, and put their trajectories into TransferQueue."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import transfer_queue as tq
from tensordict import TensorDict
from verl.utils.tensordict_utils import list_of_dict_to_tensordict

from envs.core import Case, Chat, Env
from envs.core.record import Record
from verl_ext.rollout.dispatcher import Group
from verl_ext.rollout.transcript import Trajectory
from verl_ext.trainer.event_loops import EventLoop
from verl_ext.trainer.micro_batches import IMAGES
from verl_ext.trainer.redraw import Redraw
from verl_ext.trainer.stopping import unless_stopped


@dataclass(frozen=True)
class Played:
    groups: list[Group]
    """There is one group to train on for each case that was asked for."""
    dropped: list[Group] = field(default_factory=list)


@dataclass
class AgentLoop:
    """veRL calls this for rollouts. It returns once all episodes have ended, so the replay buffer never polls."""

    env: Env[Any]
    loop: EventLoop
    rollouts: int
    on_played: Callable[[list[Record]], None]
    redraw: Redraw | None = None

    async def play(self, cases: list[Case], step: int, first: int = 0) -> Played:
        """Play the cases that a step's batch has from position `first` on."""
        play = partial(self.loop.dispatcher.play_all, rollouts=self.rollouts, step=step, first=first)
        groups = await play(cases)
        return Played(*await self.redraw.fill(groups, step, play, first)) if self.redraw else Played(groups)

    def generate_sequences(self, batch: TensorDict) -> None:
        step, cases = int(batch["global_steps"]), [self.env.case_of(row) for row in batch["row"]]
        played = self.loop.run(unless_stopped(self.play(cases, step)))
        self.on_played([record for group in (*played.groups, *played.dropped) for record in group])
        if not enqueue(list(batch["uid"]), range(len(cases)), played.groups, step):
            raise nothing_to_train_on(step)


def nothing_to_train_on(step: int) -> RuntimeError:
    return RuntimeError(f"Step {step} has nothing to train on: every episode was void, or the policy never spoke")


def enqueue(uids: Sequence[str], numbers: Sequence[int], groups: Sequence[Group], step: int) -> int:
    """Put finished groups into the queue, and return how many rows they gave. `numbers` order them in a batch."""
    keys, rows, tags = [], [], []
    for uid, number, group in zip(uids, numbers, groups, strict=True):
        for session, (peers, chat, trajectory) in enumerate(_trajectories(group)):
            # Each chat is its own veRL session, so it keeps its own reward. The `uid` field names its group.
            keys.append(f"{uid}_{session}_0")
            rows.append(_fields(trajectory, sum(chat.rewards.values())) | {"uid": f"{uid}-{peers}"})
            role = f"{group[0].episode.metric_prefix}{chat.role}"
            place = {"case": number, "peers": peers, "session": session}
            tags.append(_tag(trajectory, step) | place | {"role": role, "game": chat.game})
    if keys:
        tq.kv_batch_put(keys=keys, partition_id="train", fields=list_of_dict_to_tensordict(rows), tags=tags)
    tq.kv_batch_put(keys=list(uids), partition_id="train", tags=[{"status": "finished"}] * len(uids))
    return len(keys)


def _trajectories(group: Sequence[Record]) -> Iterator[tuple[int, Chat, Trajectory]]:
    """Yield the chats that are trained on, each with the number of its comparison group within the case."""
    peers: dict[tuple[str, str], int] = defaultdict(lambda: len(peers))
    for record in group:
        if record.status == "scored":
            for chat in record.episode.chats:
                if chat.kind == "policy" and isinstance(chat.speaker, Trajectory) and chat.speaker.turns:
                    yield peers[chat.role, chat.situation], chat, chat.speaker


def _fields(trajectory: Trajectory, reward: float) -> dict[str, Any]:
    prompt, response = (torch.tensor(ids, dtype=torch.int64) for ids in (trajectory.prompt, trajectory.response))
    ids = torch.cat([prompt, response])
    mask = torch.tensor(trajectory.sampled, dtype=torch.int64)
    scores = torch.zeros(len(mask))
    scores[-1] = reward
    return {
        "prompts": prompt,
        "responses": response,
        "input_ids": ids,
        "position_ids": torch.arange(len(ids)),
        "response_mask": mask,
        "loss_mask": mask,
        "rollout_log_probs": torch.tensor(trajectory.log_probs),
        "rm_scores": scores,
        "num_turns": trajectory.turns,
        **({IMAGES: {"images": list(trajectory.images)}} if trajectory.images is not None else {}),
    }


def _tag(trajectory: Trajectory, step: int) -> dict[str, Any]:
    prompt, response = len(trajectory.prompt), len(trajectory.response)
    return {
        "status": "success",
        "prompt_len": prompt,
        "response_len": response,
        "seq_len": prompt + response,
        "global_steps": step,
        "min_global_steps": min(trajectory.versions),
        "max_global_steps": max(trajectory.versions),
    }
