"""Runs of the real command through the real vLLM, on CPUs."""

import pyarrow as pa
import pyarrow.parquet as pq

from tests import tiny, tiny_vision
from tests.gpu import on_cpu
from tests.verl_ext.stack.runs import HERE, Run, can_isolate, toy_run
from verl_ext.runs.run_folder import read_lines

LORA = "actor_rollout_ref.model.lora_rank=8"
IMAGE_TASK = (
    *("experiment=comparative", f"env.name={HERE / 'looking.py'}:Looking", "roles.reader.max_tokens=5"),
    "data={train_files:rows.parquet,val_files:rows.parquet,train_batch_size:2}",
)
# At this rate a sampler that missed an update is off by far more than the bound on the gap.
_QUICK = (
    "actor_rollout_ref={rollout:{n:3},actor:{optim:{lr:1e-2}}}",
    "trainer={total_training_steps:3,val_before_train:false,test_freq:-1}",
)


def text_model(folder, **changes):
    return tiny.save(folder, head_dim=16, **changes)


def vision_model(folder, kind):
    """Gemma's window is longer than an image, as in the published models, and shorter than a prompt."""
    folder.mkdir()
    return tiny_vision.save(folder, kind, **({"sliding_window": 24} if kind == "gemma3" else {}))


def _options(home, gpus=1):
    """A run can import the modules in its `home`."""
    variables = on_cpu.variables(gpus) | {"VLLM_ON_CPU_LOG": str(home / "engines.jsonl")}
    return {"hardware": "gpu", "variables": variables | {"PYTHONPATH": f"{variables['PYTHONPATH']}:{home}"}}


def command(home, name, *arguments, run_dir="run", **options):
    return Run(home, name, *on_cpu.OVERRIDES, *arguments, run_dir=run_dir, **_options(home, **options))


def text_run(home, model, *overrides, **options):
    return toy_run(home, model, *on_cpu.OVERRIDES, *_QUICK, *overrides, **_options(home, **options))


def write_image_rows(home):
    """Each case has two images of different shapes."""

    def row(seed):
        images = [{"bytes": tiny_vision.image(seed)}, {"bytes": tiny_vision.image(seed + 100, (56, 112))}]
        task = {"ground_truth": "A", "classes": ["benign", "malignant"], "target": "benign"}
        return {
            "ability": "comparative",
            "images": images,
            "reward_model": task,
            "extra_info": {"sample_id": f"c{seed}"},
        }

    pq.write_table(pa.Table.from_pylist([row(0), row(1)]), home / "rows.parquet")


def image_run(home, model, *overrides):
    write_image_rows(home)
    return command(home, "train", *IMAGE_TASK, f"model={model}", "best_by=reward", *_QUICK, *overrides)


def engine_log(home):
    return read_lines(home / "engines.jsonl")


def assert_listens_on_loopback_alone(run):
    if can_isolate():  # Otherwise the sockets seen are the whole machine's.
        assert run.listening and all(address.is_loopback for address in run.listening), run.listening


def assert_sampler_follows_trainer(run, steps=3):
    """The first gap is from before any update, and each later one from after one more."""
    gaps = run.succeeded().series("actor/log_prob_gap_max")
    print("Largest gap of each step:", gaps)
    assert len(gaps) == steps and max(gaps) < 1e-3
    assert min(run.series("actor/grad_norm")) > 0
    assert {episode["status"] for episode in run.episodes} == {"scored"}
    assert_listens_on_loopback_alone(run)
