"""A vLLM engine that this process drives itself, without Ray."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager

from omegaconf import DictConfig

from verl_ext.models.checks import served_length
from verl_ext.rollout.sampling import Completion, Sampling, Shown
from verl_ext.rollout.servers import Generate, for_vllm
from verl_ext.settings.placement import Service


@contextmanager
def engine(config: DictConfig, service: Service, gpus: range, trust_remote_code: bool) -> Iterator[Generate]:
    if config.repeatable:
        os.environ["VLLM_BATCH_INVARIANT"] = "1"
    from vllm import AsyncEngineArgs, SamplingParams
    from vllm.inputs import tokens_input
    from vllm.sampling_params import RequestOutputKind
    from vllm.v1.engine.async_llm import AsyncLLM

    rollout = config.actor_rollout_ref.rollout
    llm = AsyncLLM.from_engine_args(
        AsyncEngineArgs(
            model=service.model,
            dtype=rollout.dtype,
            trust_remote_code=trust_remote_code,
            device_ids=list(gpus),
            tensor_parallel_size=len(gpus),
            gpu_memory_utilization=service.share,
            quantization=service.quantization,
            max_model_len=served_length(config, str(service.model), trust_remote_code),
            enable_prefix_caching=rollout.enable_prefix_caching,
            generation_config="vllm",  # Or the model's own file would change the sampling.
            disable_log_stats=True,
        )
    )

    async def generate(prompt: list[int], sampling: Sampling, shown: Shown | None) -> Completion:
        request = for_vllm(prompt, sampling, shown)
        settings = request["sampling_params"] | {"logprobs": 0, "output_kind": RequestOutputKind.FINAL_ONLY}
        given = tokens_input(request["prompt_ids"])
        if request.get("image_data"):
            # As veRL's server sends it.
            given = {"prompt_token_ids": request["prompt_ids"], "multi_modal_data": {"image": request["image_data"]}}
            given["mm_processor_kwargs"] = request["mm_processor_kwargs"]
        stream = llm.generate(given, SamplingParams(**settings), uuid.uuid4().hex)
        sampled = [output async for output in stream][-1].outputs[0]
        ids = list(sampled.token_ids)
        return Completion(ids, [odds[token].logprob for token, odds in zip(ids, sampled.logprobs, strict=True)])

    try:
        yield generate
    finally:
        llm.shutdown()
