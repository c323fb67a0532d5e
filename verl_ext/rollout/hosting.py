"""Models in the command's own process, for runs that train nothing and so need no Ray."""

import os
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from omegaconf import DictConfig
from transformers.utils import logging

from envs.core import Case, Env
from verl_ext.cpu.environment import CORES_VARIABLE, SCRATCH_VARIABLE
from verl_ext.models import checks
from verl_ext.rollout.local.server import EngineLimits, LocalServer
from verl_ext.rollout.sampling import Completion, Sampling, Shown
from verl_ext.rollout.servers import Generate, for_local, for_vllm
from verl_ext.settings.hardware import core_count
from verl_ext.settings.sections import Seeing, processor_kwargs, served_models
from verl_ext.trainer.checkpoints import is_weights


def check(config: DictConfig, env: Env[Any], cases: Sequence[Case], with_policy: bool, scratch: Path) -> None:
    """A checkpoint is exported here, and the config then names the export."""
    logging.disable_progress_bar()
    model = config.actor_rollout_ref.model
    if with_policy:
        if is_weights(Path(model.path)):
            from verl_ext.trainer.export import export

            export(Path(model.path), scratch / "policy", trust_remote_code=model.trust_remote_code)
            model.path = str(scratch / "policy")
        checks.check_policy(config, ((f"case {case.id}", env.opening(case)) for case in cases))
    checks.check_served(config, env.opening(cases[0]))


@contextmanager
def host(config: DictConfig, with_policy: bool, scratch: Path) -> Iterator[dict[str, Sequence[Generate]]]:
    """One server for each model, by its folder."""
    rollout, policy = config.actor_rollout_ref.rollout, config.actor_rollout_ref.model
    shares = {folder: role.gpu_memory_utilization for folder, role in served_models(config).items()}
    if with_policy:
        shares[policy.path] = rollout.gpu_memory_utilization
    os.environ.update({CORES_VARIABLE: str(core_count()), SCRATCH_VARIABLE: str(scratch)})
    with ExitStack() as running:
        servers: dict[str, Sequence[Generate]] = {}
        for folder, share in shares.items():
            trusted = policy.trust_remote_code and folder == policy.path
            with checks.blame(f"The model {folder} will not load"):
                if config.hardware == "cpu":
                    own = processor_kwargs(config.data) if with_policy and folder == policy.path else {}
                    seeing = Seeing(processor_kwargs=own, cache_gb=config.savings.image_cache_gb)
                    servers[folder] = [
                        _on_cpu(LocalServer(folder, EngineLimits.from_rollout(rollout), trusted, seeing))
                    ]
                else:
                    servers[folder] = [running.enter_context(_on_gpu(config, folder, share, trusted))]
        yield servers


def _on_cpu(server: LocalServer) -> Generate:
    return lambda prompt, sampling, shown: server.generate("", **for_local(prompt, sampling, shown))


@contextmanager
def _on_gpu(config: DictConfig, folder: str, memory_share: float, trust_remote_code: bool) -> Iterator[Generate]:
    from vllm import AsyncEngineArgs, SamplingParams
    from vllm.inputs import tokens_input
    from vllm.sampling_params import RequestOutputKind
    from vllm.v1.engine.async_llm import AsyncLLM

    rollout = config.actor_rollout_ref.rollout
    engine = AsyncLLM.from_engine_args(
        AsyncEngineArgs(
            model=folder,
            dtype=rollout.dtype,
            trust_remote_code=trust_remote_code,
            tensor_parallel_size=rollout.tensor_model_parallel_size,
            gpu_memory_utilization=memory_share,
            max_model_len=checks.served_length(config, folder, trust_remote_code),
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
        stream = engine.generate(given, SamplingParams(**settings), uuid.uuid4().hex)
        sampled = [output async for output in stream][-1].outputs[0]
        ids = list(sampled.token_ids)
        return Completion(ids, [odds[token].logprob for token, odds in zip(ids, sampled.logprobs, strict=True)])

    try:
        yield generate
    finally:
        engine.shutdown()
