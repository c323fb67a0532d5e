"""Patches to the way veRL serves with vLLM and sends it weights. Importing this module imports vLLM.

The sender waits on its socket without a limit, so it never learns that vLLM has failed to load a weight. And the
socket is named by Ray's job id, which is the same in every new local Ray, so two runs on one machine would meet.
"""

import os
from concurrent.futures import Future
from typing import Any

import ray
import zmq
from verl.workers.rollout.vllm_rollout import vllm_async_server, vllm_rollout

from verl_ext.compat import replaced

_POLL_MILLISECONDS = 200


class PortlessServer(vllm_async_server.vLLMHttpServer):
    """A server that opens no port. veRL's would serve its model to the whole network without authentication."""

    async def run_server(self, args: Any) -> None:
        vllm_async_server.run_uvicorn = _listen_nowhere
        await super().run_server(args)


async def _listen_nowhere(*_: Any) -> tuple[int, None]:
    return 0, None


def _socket_id() -> str:
    """Return a name that a trainer's rank and its vLLM server share. A node's id is drawn anew at each start."""
    context = ray.get_runtime_context()
    return f"{context.get_node_id()[:16]}-{context.get_job_id()}"


def name_receivers_socket() -> None:
    """Name the receiver's socket. Call this in veRL's server before the engine starts, whose workers inherit it."""
    os.environ["VERL_RAY_JOB_ID"] = _socket_id()


class WeightsRejected(Exception):
    pass


class _WatchedSocket:
    """A socket that stops waiting when the remote call that should answer it has failed."""

    def __init__(self, socket: Any, receiver: Future[Any]) -> None:
        self._socket, self._receiver, self.close = socket, receiver, socket.close

    def send_pyobj(self, message: Any) -> None:
        self._wait(zmq.POLLOUT)
        self._socket.send_pyobj(message)

    def recv(self) -> Any:
        self._wait(zmq.POLLIN)
        return self._socket.recv()

    def _wait(self, event: int) -> None:
        while not self._socket.poll(_POLL_MILLISECONDS, event):
            if self._receiver.done():
                self._receiver.result()


class WatchfulAdapter(vllm_rollout.ServerAdapter):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.zmq_handle: str = self.zmq_handle.replace(ray.get_runtime_context().get_job_id(), _socket_id(), 1)
        # Of a replica's ranks only the first calls the server. Its error ends the run for the others too.
        self._receiver: Future[Any] = Future()

    async def _execute_method(self, method: str, non_block: bool = False, **options: Any) -> Any:
        answer = await super()._execute_method(method, non_block, **options)
        if non_block and answer is not None:
            self._receiver = answer.future()
        return answer

    async def update_weights(self, weights: Any, **options: Any) -> None:
        adapter = self

        class Sender(vllm_rollout.BucketedWeightSender):
            def _init_socket(self) -> None:
                super()._init_socket()
                self.socket: Any = _WatchedSocket(self.socket, adapter._receiver)

        try:
            with replaced(vllm_rollout, "BucketedWeightSender", Sender):
                await super().update_weights(weights, **options)
        except ray.exceptions.RayTaskError as error:
            raise WeightsRejected(f"vLLM could not load the trainer's weights: {str(error.cause)[:800]}") from error
