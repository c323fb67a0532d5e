"""Run a vLLM engine from this process, without Ray."""

import os
import secrets
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from omegaconf import DictConfig

from verl_ext.models.checks import served_length
from verl_ext.planning.placement import Service
from verl_ext.rollout.sampling import Completion, ImageInputs, Sampling
from verl_ext.rollout.servers import Generate
from verl_ext.rollout.vllm.requests import STRUCTURED_OUTPUTS, ImageDecoder, for_vllm, with_structured_outputs
from verl_ext.settings.backends import capabilities

_AS_IN_TRAINING = (
    *("dtype", "enforce_eager", "enable_prefix_caching", "logprobs_mode"),
    *("max_num_seqs", "max_num_batched_tokens"),
)


def engine_arguments(config: DictConfig, service: Service, gpus: range, is_policy: bool) -> dict[str, Any]:
    """Return the fields of vLLM's `AsyncEngineArgs`."""
    rollout = config.actor_rollout_ref.rollout
    trusted = is_policy and config.actor_rollout_ref.model.trust_remote_code
    return {
        **{key: rollout[key] for key in _AS_IN_TRAINING},
        "model": service.model,
        "trust_remote_code": trusted,
        "device_ids": list(gpus),
        "tensor_parallel_size": len(gpus),
        "gpu_memory_utilization": service.share,
        "quantization": service.quantization,
        "max_model_len": served_length(config, str(service.model), trusted),
        # With a fixed seed, an evaluation that is taken up again would draw its earlier samples once more.
        "seed": secrets.randbits(31),
        "generation_config": "vllm",  # Or the model's own file would change the sampling.
        "disable_log_stats": True,
        "worker_extension_cls": "verl_ext.compat.vllm_store.LoopbackStore",
        **STRUCTURED_OUTPUTS,
    }


@contextmanager
def engine(config: DictConfig, service: Service, gpus: range, is_policy: bool) -> Iterator[Generate]:
    os.environ.update(capabilities(config).environment())
    if config.repeatable:
        os.environ["VLLM_BATCH_INVARIANT"] = "1"
    from vllm import AsyncEngineArgs, SamplingParams
    from vllm.inputs import tokens_input
    from vllm.sampling_params import RequestOutputKind
    from vllm.v1.engine.async_llm import AsyncLLM

    llm = AsyncLLM.from_engine_args(AsyncEngineArgs(**engine_arguments(config, service, gpus, is_policy)))
    decoded = ImageDecoder()

    async def generate(prompt: list[int], sampling: Sampling, vision: ImageInputs | None) -> Completion:
        request = for_vllm(prompt, sampling, vision, config.repeatable)
        settings = request["sampling_params"] | {"logprobs": 0, "output_kind": RequestOutputKind.FINAL_ONLY}
        given = tokens_input(request["prompt_ids"])
        if images := await decoded(request.get("images", ())):
            # As veRL's server sends it.
            given = {"prompt_token_ids": request["prompt_ids"], "multi_modal_data": {"image": images}}
            given["mm_processor_kwargs"] = request["mm_processor_kwargs"]
        stream = llm.generate(given, SamplingParams(**with_structured_outputs(settings)), uuid.uuid4().hex)
        sampled = next(iter([output async for output in stream][-1].outputs), None)
        if sampled is None or sampled.finish_reason not in ("stop", "length"):
            return Completion([], [], aborted=True)
        ids = list(sampled.token_ids)
        return Completion(ids, [logprobs[token].logprob for token, logprobs in zip(ids, sampled.logprobs, strict=True)])

    try:
        yield generate
    finally:
        llm.shutdown()
