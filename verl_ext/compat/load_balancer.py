"""Keep veRL's trainer from starting a load balancer, which no setting turns off.

The agent loop sends all of a case's requests to one replica, whose cache then holds the prompt. The balancer would be
an idle process that takes as long to start as a trainer rank.
"""

from verl.trainer.ppo.v1 import trainer_base, trainer_separate_async
from verl.workers.rollout.llm_server import LLMServerManager


class _ManagerWithoutBalancer(LLMServerManager):
    async def _init_global_load_balancer(self) -> None:
        self.global_load_balancer = None


def apply() -> None:
    trainer_base.LLMServerManager = trainer_separate_async.LLMServerManager = _ManagerWithoutBalancer
