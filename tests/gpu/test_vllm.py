"""What MedRL passes to vLLM and to veRL's vLLM server, given to their real classes."""

import asyncio
import os
from types import SimpleNamespace
from unittest import mock

import pytest
import vllm

from envs.core import Message
from tests import tiny_vision
from tests.gpu import hollow
from verl_ext.compat.vllm_http import PortlessServer
from verl_ext.rollout import vllm_engine
from verl_ext.rollout.sampling import Sampling
from verl_ext.rollout.served import replica_settings
from verl_ext.rollout.servers import remote
from verl_ext.rollout.transcript import Transcript, Voice
from verl_ext.rollout.voices import policy_renderer
from verl_ext.settings.compose import CONFIG_DIR, compose_config
from verl_ext.settings.placement import policy_service
from verl_ext.settings.plan import make_plan

hollow.spare_verl_the_rest()
EXPERIMENTS = sorted(file.stem for file in (CONFIG_DIR / "experiment").glob("*.yaml"))


@pytest.fixture(autouse=True)
def eight_gpus(gpus, monkeypatch):
    gpus(8)
    monkeypatch.setattr("ray.get_runtime_context", lambda: SimpleNamespace(get_job_id=lambda: "job"))
    monkeypatch.setattr("ray.util.get_node_ip_address", lambda: "127.0.0.1")
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture
def small(tiny_model, vision_model):
    """An experiment as it stands, with a tiny model of its own model's family, and a batch that the sample fills."""

    def overrides(experiment, hardware="node"):
        chosen = [f"experiment={experiment}", f"hardware={hardware}"]
        config, _ = compose_config(chosen)
        kind = {"Qwen/Qwen3-VL": "qwen3_vl", "Qwen/Qwen2.5-VL": "qwen2_5_vl"}.get(config.model.rsplit("-", 2)[0])
        rules = ["env.scorers={entities:rules,pathologies:rules}"] * (experiment == "curv")
        return [*chosen, f"model={vision_model(kind) if kind else tiny_model}", "data.train_batch_size=16", *rules]

    return overrides


async def verls_server(rollout, model):
    from verl.workers.rollout.replica import RolloutMode

    server = PortlessServer(rollout, model, RolloutMode.HYBRID, [], 0, 0, rollout.tensor_model_parallel_size, 1, "0,1")
    await server.launch_server()
    assert server.get_server_address()[1] == 0
    return remote(SimpleNamespace(generate=SimpleNamespace(remote=server.generate)), on_vllm=True)


async def converse(config, generate, images=()):
    """Two turns. Returns the ids that we would train on, up to the last reply, and those that vLLM would run."""
    renderer = policy_renderer(config.actor_rollout_ref.model, config.data)
    sampling = Sampling(8, 0.7, 0.9, stop_token_ids=renderer.stop_ids)
    chat = Transcript(Voice("reader", renderer, sampling, 4000, 4000), generate, seed=1)
    messages = [Message("user", "What is it?", images[:2])]
    messages += [Message("assistant", (await chat.reply(messages)).raw), Message("user", "And now?", images[2:])]
    await chat.reply(messages)
    request = hollow.ENGINES[-1].requests[-1]
    assert (request.sampling_params.temperature, request.sampling_params.logprobs) == (0.7, 0)
    return [*chat.prompt, *chat.response[:-3]], request.prompt_token_ids


def test_it_is_the_release_that_verl_pins():
    assert vllm.__version__ == "0.24.0"


@pytest.mark.parametrize("hardware", ["gpu", "node", "cluster"])
@pytest.mark.parametrize("experiment", EXPERIMENTS)
def test_every_experiment_passes_verls_validation(medrl, small, monkeypatch, experiment, hardware):
    if hardware == "cluster":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # Then the file's two nodes of eight stand.
    status, printed = medrl("check", *small(experiment, hardware))
    assert (status, "rollout back end: vllm" in printed) == (0, True), printed


@pytest.mark.parametrize(
    ("experiment", "extra"),
    [(name, "") for name in EXPERIMENTS]
    + [
        ("consultation", "actor_rollout_ref.rollout={quantization:fp8,tensor_model_parallel_size:2}"),
        ("consultation", "repeatable=true"),
    ],
)
def test_verls_server_takes_the_policys_settings_and_requests(small, tmp_path, monkeypatch, experiment, extra):
    monkeypatch.setattr("verl.workers.engine.utils.enable_full_determinism", lambda seed: None)
    config = make_plan([*small(experiment), *extra.split()], "train", tmp_path / "data").config
    rollout, model = config.actor_rollout_ref.rollout, config.actor_rollout_ref.model

    async def talk():
        return await converse(config, await verls_server(rollout, model))

    ours, theirs = asyncio.run(talk())
    assert ours == theirs
    built = hollow.ENGINES[-1].vllm_config
    assert (built.load_config.load_format, built.model_config.quantization) == ("auto", rollout.quantization)
    assert bool(built.lora_config) == bool(model.lora_rank)


def test_a_served_model_is_loaded_and_quantised_by_vllm_itself(small, tmp_path):
    patient = "roles.patient={placement:own,tensor_parallel_size:2,quantization:fp8}"
    plan = make_plan([*small("consultation"), patient], "train", tmp_path / "data")
    asyncio.run(verls_server(*replica_settings(plan.config, *plan.placement.services)))
    built = hollow.ENGINES[-1].vllm_config
    assert (built.load_config.load_format, built.parallel_config.tensor_parallel_size) == ("auto", 2)
    assert (built.cache_config.gpu_memory_utilization, built.model_config.quantization) == (0.85, "fp8")
    assert not built.quant_config.is_checkpoint_fp8_serialized


@pytest.mark.parametrize("through", ["training", "evaluation"])
@pytest.mark.parametrize("kind", tiny_vision.FAMILIES)
def test_vllm_expands_images_into_the_ids_that_are_trained_on(vision_model, tmp_path, kind, through):
    config = make_plan(["experiment=grounding", f"model={vision_model(kind)}"], "train", tmp_path / "data").config
    images = (tiny_vision.image(0), tiny_vision.image(1, (56, 112)), tiny_vision.image(2))

    async def talk():
        if through == "training":
            generate = await verls_server(config.actor_rollout_ref.rollout, config.actor_rollout_ref.model)
            return await converse(config, generate, images)
        with vllm_engine.engine(config, policy_service(config, 8), range(3, 4), False) as generate:
            assert hollow.ENGINES[-1].vllm_config.parallel_config.assigned_physical_gpu_ids == [3]
            return await converse(config, generate, images)

    ours, theirs = asyncio.run(talk())
    assert ours == theirs
    assert len(hollow.ENGINES[-1].requests[-1].mm_features) == 3
