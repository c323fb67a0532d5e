"""Play the episodes of a batch of cases for veRL's trainer, and put their trajectories into TransferQueue."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import transfer_queue as tq
from tensordict import TensorDict
from verl.utils.tensordict_utils import list_of_dict_to_tensordict

from envs.core import Case, Chat
from envs.core.record import Record
from verl_ext.rollout.runner import EpisodeRunner
from verl_ext.rollout.transcript import Transcript
from verl_ext.trainer.micro_batches import IMAGES
from verl_ext.trainer.redraw import Group, Redraw
from verl_ext.trainer.stopping import unless_stopped


class AgentLoop:
    """veRL calls this for rollouts. It returns once all episodes have ended, so the replay buffer never polls."""

    def __init__(
        self,
        runner: EpisodeRunner,
        rollouts: int,
        on_played: Callable[[list[Record]], None],
        redraw: Redraw | None = None,
    ) -> None:
        self._runner, self._rollouts, self._on_played, self._redraw = runner, rollouts, on_played, redraw
        self._cases_seen = 0

    async def _play(self, cases: list[Case], step: int) -> tuple[list[Group], list[Group]]:
        """Return the groups to train on, and those that were played and dropped."""
        play = partial(self._runner.play_all, rollouts=self._rollouts, step=step)
        groups = await play(cases)
        return await self._redraw.fill(groups, step, play) if self._redraw else (groups, [])

    def generate_sequences(self, batch: TensorDict) -> None:
        step, uids = int(batch["global_steps"]), list(batch["uid"])
        cases = [self._runner.env.case_of(row) for row in batch["row"]]
        groups, dropped = asyncio.run(unless_stopped(self._play(cases, step)))
        self._on_played([record for group in (*groups, *dropped) for record in group])

        keys, rows, tags = [], [], []
        for uid, group in zip(uids, groups, strict=True):
            self._cases_seen += 1
            for session, (peers, chat, transcript) in enumerate(_trajectories(group)):
                # Each chat is its own veRL session, so it keeps its own reward. The `uid` field names its group.
                keys.append(f"{uid}_{session}_0")
                rows.append(_fields(transcript, sum(chat.rewards.values())) | {"uid": f"{uid}-{peers}"})
                role = f"{group[0].episode.metric_prefix}{chat.role}"
                place = {"case": self._cases_seen, "peers": peers, "session": session}
                tags.append(_tag(transcript, step) | place | {"role": role, "game": chat.game})
        if not keys:
            raise RuntimeError(
                f"Step {step} has nothing to train on: every episode was void, or the policy never spoke"
            )
        tq.kv_batch_put(keys=keys, partition_id="train", fields=list_of_dict_to_tensordict(rows), tags=tags)
        tq.kv_batch_put(keys=uids, partition_id="train", tags=[{"status": "finished"}] * len(uids))


def _trajectories(group: Sequence[Record]) -> Iterator[tuple[int, Chat, Transcript]]:
    """Yield the chats that are trained on, each with the number of its comparison group within the case."""
    peers: dict[tuple[str, str], int] = defaultdict(lambda: len(peers))
    for record in group:
        if record.status == "scored":
            for chat in record.episode.chats:
                if chat.kind == "policy" and isinstance(chat.speaker, Transcript) and chat.speaker.turns:
                    yield peers[chat.role, chat.situation], chat, chat.speaker


def _fields(transcript: Transcript, reward: float) -> dict[str, Any]:
    ids = torch.tensor(transcript.prompt + transcript.response)
    mask = torch.tensor(transcript.sampled, dtype=torch.int64)
    scores = torch.zeros(len(mask))
    scores[-1] = reward
    return {
        "prompts": torch.tensor(transcript.prompt),
        "responses": torch.tensor(transcript.response),
        "input_ids": ids,
        "position_ids": torch.arange(len(ids)),
        "response_mask": mask,
        "loss_mask": mask,
        "rollout_log_probs": torch.tensor(transcript.log_probs),
        "rm_scores": scores,
        "num_turns": transcript.turns,
        **({IMAGES: {"images": list(transcript.images)}} if transcript.generation.renderer.processing else {}),
    }


def _tag(transcript: Transcript, step: int) -> dict[str, Any]:
    prompt, response = len(transcript.prompt), len(transcript.response)
    return {
        "status": "success",
        "prompt_len": prompt,
        "response_len": response,
        "seq_len": prompt + response,
        "global_steps": step,
        # The version of the weights that sampled it.
        "min_global_steps": step - 1,
        "max_global_steps": step - 1,
    }
