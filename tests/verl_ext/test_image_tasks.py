"""The image tasks in the commands that start no run: check, eval and play."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from data_builders.loader import load_cases, load_dialogues
from tests.envs.one_turn import env_of
from tests.images import encoded, put
from tests.tiny_vision import image
from verl_ext.runs.run_folder import read_config, read_lines

NO_VALIDATION = ("hardware=cpu", "data.train_batch_size=1", "trainer={test_freq:-1,val_before_train:false}")
OTHERS_ROW = {
    "data_source": "MS-CXR",
    "ability": "abnormality_grounding",
    "prompt": [{"role": "user", "content": "<image>\nWhere is the edema?"}],
    "images": [{"bytes": encoded(np.arange(600, dtype=np.uint16).reshape(20, 30)), "path": None}],
    "reward_model": {"style": "iou", "ground_truth": [[0.1, 0.2, 0.5, 0.6]], "label": "Edema"},
    "extra_info": {"split": "train", "index": 0},
}


def written(folder, *rows):
    pq.write_table(pa.Table.from_pylist(list(rows)), folder / "rows.parquet", row_group_size=2)
    return folder / "rows.parquet"


@pytest.fixture
def check(medrl, vision_model, tmp_path):
    def run(rows, *more, task="grounding", kind="qwen3_vl", sft=False):
        files = f"data.train_files={written(tmp_path, *rows)}"
        usual = (*NO_VALIDATION[:2], "--sft") if sft else NO_VALIDATION
        return medrl("check", f"experiment={task}", f"model={vision_model(kind)}", files, *usual, *more)

    return run


def test_a_grounding_file_that_others_built_passes_with_images_inside_or_beside_it(check, tmp_path):
    beside = OTHERS_ROW | {"images": [{"bytes": None, "path": put(tmp_path / "scan.dicom").name}]}
    status, printed = check([OTHERS_ROW, beside])
    assert status == 0, printed
    assert "env.boxes=qwen3_vl" in printed


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"prompt": [*OTHERS_ROW["prompt"], {"role": "assistant", "content": "There."}]}, "gives the answer away"),
        ({"prompt": [{"role": "user", "content": "Is it at [100, 200, 500, 600]?"}]}, "holds a box of the answer"),
        ({"images": []}, "it has no image"),
        ({"images": [{"bytes": image(0)[:200], "path": None}]}, "image 1 cannot be decoded"),
        ({"images": [{"bytes": None, "path": "gone.png"}]}, "gone.png) cannot be read"),
        ({"extra_info": {}}, "has no split and no index"),
        ({"reward_model": {"ground_truth": [[10, 20, 50, 60]]}}, "is no box"),
        ({"reward_model": {"ground_truth": [[0.5, 0.2, 0.1, 0.6]]}}, "is no box"),
    ],
)
def test_check_names_the_row_of_a_grounding_file_that_is_unfit(check, change, complaint):
    status, printed = check([OTHERS_ROW, OTHERS_ROW | change])
    assert status == 2
    assert "rows.parquet, row 2: " in printed
    assert complaint in printed


def test_four_images_past_the_prompt_budget_are_named_before_training(check):
    def row(count):
        task = {"ground_truth": "A", "classes": ["a", "b"], "target": "a"}
        images = [{"bytes": image(seed, (112, 112))} for seed in range(count)]
        return {"ability": "comparative", "images": images, "reward_model": task, "extra_info": {"index": count}}

    settings = {"task": "comparative", "kind": "qwen2_5_vl"}
    status, printed = check([row(2), row(4)], "data.max_prompt_length=135", **settings)
    assert status == 2
    assert "1 row(s) exceed data.max_prompt_length=135" in printed
    assert "rows.parquet, row 2" in printed
    assert check([row(4)], "data.max_prompt_length=135", "data.mm_processor_kwargs.max_pixels=3136", **settings)[0] == 0


def test_sft_never_cuts_a_dialogue_with_an_image(check):
    messages = [{"role": "user", "content": "Where?"}, {"role": "assistant", "content": "There."}]
    limits = ("data.max_length=12", "data.truncation=right")
    status, printed = check([{"messages": messages, "images": [{"bytes": image(0)}]}], *limits, sft=True)
    assert status == 2
    assert "they are never cut" in printed


@pytest.mark.parametrize(
    ("override", "complaint"),
    [
        ("algo=ppo", "no critic for a vision model"),
        ("data.mm_processor_kwargs={max_pixel:9}", "which takes: min_pixels, max_pixels"),
        ("data.mm_processor_kwargs.max_pixels=many", "takes a whole number"),
        ("actor_rollout_ref.model.use_remove_padding=true", "without use_remove_padding"),
    ],
)
def test_settings_that_a_vision_model_cannot_have_are_refused(check, override, complaint):
    status, printed = check([OTHERS_ROW], override)
    assert status == 2
    assert complaint in printed


@pytest.mark.parametrize("stage", [(), ("--sft",), ("--eval",)])
def test_an_image_task_refuses_a_model_that_cannot_see(medrl, tiny_model, stage):
    status, printed = medrl("check", *stage, "experiment=comparative", "hardware=cpu", f"model={tiny_model}")
    assert status == 2
    assert "cannot see them" in printed


def test_smolvlm_in_one_tile_is_refused_for_vllm(check):
    assert check([OTHERS_ROW], "hardware=gpu", kind="idefics3")[0] == 0
    status, printed = check(
        [OTHERS_ROW], "hardware=gpu", "data.mm_processor_kwargs.do_image_splitting=false", kind="idefics3"
    )
    assert status == 2
    assert "vLLM counts no pixels" in printed


def test_a_text_task_takes_a_vision_model(medrl, vision_model):
    assert medrl("check", "experiment=selfplay", "hardware=cpu", f"model={vision_model('gemma3')}")[0] == 0


def test_sft_teaches_boxes_in_the_models_own_convention(tmp_path):
    messages = [{"role": "user", "content": "<image>Where?"}, {"role": "assistant", "content": "[0.1, 0.2, 0.5, 0.6]"}]
    file, env = (
        written(tmp_path, OTHERS_ROW | {"messages": messages}),
        env_of("experiment=grounding", "env.boxes=qwen3_vl"),
    )
    [(_, (asked, said))], [(_, case)] = load_dialogues([file], env), load_cases([file], env)
    assert json.loads(said.content) == [{"bbox_2d": [100, 200, 500, 600], "label": "Edema"}]
    assert (asked.content, asked.images) == (env.opening(case)[0].content, case.images)


def test_each_row_reads_its_own_image_from_its_row_group(tmp_path):
    file = written(tmp_path, *(OTHERS_ROW | {"images": [{"bytes": image(seed)}]} for seed in range(5)))
    cases = [case for _, case in load_cases([file], env_of("experiment=grounding"))]
    assert [cases[seed].read_images() for seed in (4, 0, 3, 1)] == [(image(seed),) for seed in (4, 0, 3, 1)]


def test_eval_runs_a_local_vision_model_with_its_own_pixel_limits(medrl, vision_model, tmp_path):
    settings = ("data.val_max_samples=4", "roles.reader.max_tokens=4", "data.mm_processor_kwargs.max_pixels=6272")
    model, settings = f"model={vision_model('qwen2_5_vl')}", (*settings, "token_caps.max_cut_share=1")
    status, printed = medrl("eval", "experiment=grounding", "hardware=cpu", model, *settings, f"run_dir={tmp_path}")
    assert status == 0, printed
    assert read_config(tmp_path)["env"].items() >= {"boxes": "qwen2_5_vl", "pixels": [3136, 6272]}.items()
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["episodes"], summary["failed"], list(summary["groups"])) == (4, 0, ["phantoms: lesion"])
    assert summary["baselines"]["blind_guess"]["mean_iou"] > 0
    assert "in pixels" in read_lines(tmp_path / "interactions.jsonl")[0]["chats"][0]["turns"][0]["content"]
