"""The real vLLM up to the point where it would touch a GPU. Importing this module puts it in place.

Arguments are parsed, the config is built, and every request is validated and preprocessed, by vLLM's own classes. In
place of the engine there is an object with its signatures, which answers with random tokens.
"""

import json
import os
import random
from types import SimpleNamespace
from unittest import mock

import torch
import vllm.platforms
from vllm.platforms.interface import UnspecifiedPlatform


class NoCard(UnspecifiedPlatform):
    device_type = "cpu"
    device_control_env_var = "CUDA_VISIBLE_DEVICES"
    supported_dtypes = (torch.bfloat16, torch.float16, torch.float32)

    def is_sleep_mode_available(self):
        return True


vllm.platforms.current_platform = NoCard()

from vllm.renderers import renderer_from_config  # noqa: E402
from vllm.v1.engine.async_llm import AsyncLLM  # noqa: E402
from vllm.v1.engine.input_processor import InputProcessor  # noqa: E402
from vllm.v1.serial_utils import MsgpackEncoder  # noqa: E402

ENGINES = []


def _engine(vllm_config, **_):
    engine = mock.create_autospec(AsyncLLM, instance=True)
    engine.vllm_config, engine.model_config, engine.requests = vllm_config, vllm_config.model_config, []
    processor, state = InputProcessor(vllm_config, renderer_from_config(vllm_config)), SimpleNamespace(awake=True)

    def note(event, awake=None):
        state.awake = state.awake if awake is None else awake
        if diary := os.environ.get("HOLLOW_DIARY"):
            where = {"pid": os.getpid(), "gpus": os.environ["CUDA_VISIBLE_DEVICES"], "model": engine.model_config.model}
            with open(diary, "a") as file:  # noqa: PTH123
                print(json.dumps({"event": event, **where}), file=file)

    async def generate(prompt, sampling_params, request_id, **_):
        assert state.awake
        request = processor.process_inputs(request_id, prompt, sampling_params, supported_tasks=("generate",))
        MsgpackEncoder().encode(request)
        engine.requests.append(request)
        note("generate")
        ids = random.Random(sampling_params.seed).choices(range(50, 110), k=min(3, sampling_params.max_tokens))
        odds = [{token: SimpleNamespace(logprob=-1.0)} for token in ids]
        yield SimpleNamespace(outputs=[SimpleNamespace(token_ids=ids, logprobs=odds, finish_reason="length")])

    engine.generate.side_effect = generate
    engine.sleep.side_effect = lambda *_, **__: note("sleep", awake=False)
    engine.wake_up.side_effect = lambda *_, **__: note("wake", awake=True)
    engine.get_supported_tasks.return_value = ("generate",)
    engine.list_loras.return_value = set()
    note("start")
    ENGINES.append(engine)
    return engine


AsyncLLM.from_vllm_config = staticmethod(_engine)
AsyncLLM.from_engine_args = staticmethod(lambda arguments: _engine(arguments.create_engine_config()))


def spare_verl_the_rest():
    """The HTTP application, which is never served, and the transfer of weights, which needs an engine's workers."""
    from verl.workers.rollout.vllm_rollout import vllm_async_server, vllm_rollout

    async def take_weights(self, weights, **_):
        assert list(weights)

    vllm_async_server.init_app_state = mock.create_autospec(vllm_async_server.init_app_state)
    vllm_rollout.ServerAdapter.update_weights = take_weights
