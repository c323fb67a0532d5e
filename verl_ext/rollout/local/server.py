"""Serve the local engine through an asynchronous `generate`. No veRL is imported, so a served role starts quickly."""

import asyncio
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from verl_ext.cpu.cores import CoreShare
from verl_ext.models.processing import processing_of
from verl_ext.models.renderers import served_renderer
from verl_ext.models.vision_forward import VisionForward
from verl_ext.rollout.local.cache import PrefixCache
from verl_ext.rollout.local.engine import Engine
from verl_ext.rollout.local.model import load_model, verified_bytes_per_slot
from verl_ext.rollout.local.request import Request
from verl_ext.rollout.sampling import Completion, Sampling
from verl_ext.settings.sections import VisionConfig

# Seconds without a new request after which a step begins. An idle engine waits longer, for a whole group.
_QUIET_AT_START, _QUIET_BETWEEN_STEPS = 0.01, 0.001
_MAX_WAITS = 50


@dataclass(frozen=True)
class EngineLimits:
    cache_gb: float
    prefix_caching: bool
    max_running: int
    max_prefill: int
    draft_tokens: int

    @classmethod
    def from_rollout(cls, rollout: Any) -> "EngineLimits":
        return cls(
            prefix_caching=rollout.enable_prefix_caching,
            max_running=rollout.max_num_seqs,
            max_prefill=rollout.max_num_batched_tokens,
            **rollout.engine_kwargs["local"],
        )


class LocalServer:
    """The server steps the engine on the event loop. Requests come and go between steps, so nothing needs a lock."""

    def __init__(
        self,
        folder: str,
        limits: EngineLimits,
        trust_remote_code: bool = False,
        vision_config: VisionConfig | None = None,
        device: str = "cpu",
        dtype: str = "float32",
        quantized: bool = False,
    ) -> None:
        model = load_model(folder, trust_remote_code, device, dtype, quantized)
        vision_config = vision_config or VisionConfig()
        processing = processing_of(folder, vision_config.processor_kwargs)
        vision = VisionForward(model, processing, frozen=True, cache_gb=vision_config.cache_gb) if processing else None
        max_slots = int(limits.cache_gb * 2**30 / verified_bytes_per_slot(model, vision))
        cache = PrefixCache(max_slots, limits.prefix_caching)
        self.engine = Engine(model, cache, limits.max_running, limits.max_prefill, limits.draft_tokens, vision)
        self._device, self._cores = device, CoreShare() if device == "cpu" else None
        self._folder = folder
        self._results: dict[Request, asyncio.Future[Completion]] = {}
        self._stepping: asyncio.Task[None] | None = None
        self._unpaused = asyncio.Event()
        self._unpaused.set()
        self.versions: tuple[int, ...] = ()
        """Replies are marked with this: the version of the policy's weights, or nothing for a frozen model."""

    async def ready(self) -> None:
        """Return once the model is loaded. Called through Ray, this raises what kept it from loading."""

    async def sleep(self) -> None:
        """Drop the cache and move the weights to the host, so that the trainer has the GPU's memory."""
        self.abort_all(RuntimeError("The server is going to sleep"))
        self.engine.model.to("cpu")
        torch.cuda.empty_cache()

    async def wake_up(self) -> None:
        self.engine.model.to(self._device)

    async def generate(
        self, request_id: str, prompt_ids: list[int], sampling_params: dict[str, Any], images: Sequence[bytes] = ()
    ) -> Completion:
        while not self._unpaused.is_set():
            await self._unpaused.wait()
        sampling = Sampling.from_params(sampling_params)
        matcher = self._matcher(sampling.json_schema) if sampling.json_schema else None
        request = self.engine.add(prompt_ids, sampling, images, matcher)
        self._results[request] = asyncio.get_running_loop().create_future()
        if self._stepping is None or self._stepping.done():
            self._stepping = asyncio.create_task(self._step_while_busy())
        try:
            return await self._results[request]
        finally:
            del self._results[request]
            self.engine.remove(request)

    def _matcher(self, schema: str) -> Any:
        from llguidance import LLMatcher

        matcher = LLMatcher(self._vocabulary, LLMatcher.grammar_from_json_schema(schema), log_level=0)
        if matcher.is_error():
            raise ValueError(f"A reply cannot be held to this schema: {matcher.get_error()}")
        return matcher

    @cached_property
    def _vocabulary(self) -> Any:
        """Return the model's tokens as llguidance takes them, which needs about a second."""
        from llguidance.hf import from_tokenizer

        renderer, size = served_renderer(self._folder), self.engine.model.config.get_text_config().vocab_size
        return from_tokenizer(renderer.tokenizer, max(size, len(renderer.tokenizer)), renderer.end_of_turn)

    def interrupt(self) -> None:
        """Empty the cache, and answer every unfinished request with the tokens that it has so far."""
        self.engine.reset()
        for request in self._results:
            self._answer(request, aborted=True)

    def pause(self) -> None:
        """Interrupt the requests, and hold new ones until `resume` is called."""
        self._unpaused.clear()
        self.interrupt()

    def resume(self) -> None:
        self._unpaused.set()

    def _answer(self, request: Request, aborted: bool = False) -> None:
        if not self._results[request].done():
            self._results[request].set_result(replace(request.completion, versions=self.versions, aborted=aborted))

    def abort_all(self, cause: Exception) -> None:
        """Empty the cache, and fail every unfinished request with `cause`."""
        self.engine.reset()
        for result in self._results.values():
            if not result.done():
                result.set_exception(cause)

    async def _step_while_busy(self) -> None:
        with self._cores.busy() if self._cores else nullcontext():
            await self._let_requests_in(_QUIET_AT_START)
            while self.engine.busy:
                if self._cores:
                    self._cores.take_share()
                self._step()
                await self._let_requests_in(_QUIET_BETWEEN_STEPS)

    def _step(self) -> None:
        try:
            finished = self.engine.step()
        except Exception as error:
            self.abort_all(error)  # The cache may be half written.
            return
        for request in finished:
            self._answer(request)

    async def _let_requests_in(self, quiet: float) -> None:
        for _ in range(_MAX_WAITS):
            known = len(self._results)
            await asyncio.sleep(quiet)
            if len(self._results) == known:
                return
