"""Self-play as it is, which also notes each row that the trainer hands to its update."""

from functools import cache
from pathlib import Path

from envs.selfplay.env import SelfPlay
from verl_ext.runs.run_folder import append_lines

FIELDS = ["prompts", "responses", "rm_scores", "advantages"]


@cache
def spy():
    import transfer_queue as tq

    from verl_ext.trainer.trainer import Trainer

    update = Trainer._update_actor

    def noting(self, batch, *args, **kwargs):
        data = tq.kv_batch_get(batch.keys, batch.partition_id, FIELDS)
        rows = zip(batch.tags, *(data[name].unbind() for name in FIELDS), strict=True)
        append_lines(
            Path("../rows.jsonl"),
            (
                {name: tag[name] for name in ("role", "game", "global_steps", "case", "session")}
                | {"prompt": prompt.tolist(), "reply": self.tokenizer.decode(reply)}
                | {"reward": float(scores.sum()), "advantage": float(advantages.mean())}
                for tag, prompt, reply, scores, advantages in rows
                if not tag.get("is_padding")
            ),
        )
        return update(self, batch, *args, **kwargs)

    Trainer._update_actor = noting


class Spied(SelfPlay):
    async def play(self, case, episode):
        spy()
        await super().play(case, episode)
