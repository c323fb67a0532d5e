"""Keep veRL's `separate_async` trainer from crashing as it starts without servers on the trainer's GPUs.

It then calls `logger.info(..., flush=True)`, which raises a TypeError unless such messages are off.
"""

import logging

from verl.trainer.ppo.v1 import trainer_separate_async


def apply() -> None:
    trainer_separate_async.logger.setLevel(logging.WARNING)
