"""Keep veRL's vLLM servers from opening a port.

Each would serve its model to the node's whole network without authentication. MedRL asks them through Ray alone.
"""

from typing import Any

from verl.workers.rollout.vllm_rollout import vllm_async_server


async def _listen_nowhere(*_: Any) -> tuple[int, None]:
    return 0, None


class PortlessServer(vllm_async_server.vLLMHttpServer):
    async def run_server(self, args: Any) -> None:
        vllm_async_server.run_uvicorn = _listen_nowhere
        await super().run_server(args)
