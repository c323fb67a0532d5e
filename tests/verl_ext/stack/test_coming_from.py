"""Each command of docs/coming-from.md is run as it stands, but with a tiny model and one short step."""

import json
from pathlib import Path

import pytest

from tests import tiny_vision
from tests.images import put
from tests.test_docs import ROOT, recorded
from tests.verl_ext.stack.runs import Run

pytestmark = pytest.mark.stack
EXPERIMENTS = ("doctor_agent_dynamic_wo_sft", "medserl", "radvlm_grpo", "comparative_r1", "curv")
SHORT = ("data.train_batch_size=2", "rollout.n_agent=2", "data.val_max_samples=2", "trainer.total_training_steps=1")
CASES = range(20)


def scan(folder, name, number):
    return put(folder / name, tiny_vision.image(number)).name


def downloads(experiment, folder, request):
    """Put the experiment's data where the page expects it, and return the overrides that make its run small."""
    fixture = request.getfixturevalue
    if experiment == "doctor_agent_dynamic_wo_sft":
        name = "MTMedDialog_sft_train.parquet"
        (folder / name).symlink_to(fixture("real_data") / "mtmeddialog" / name)
        roles = ("roles.doctor.max_tokens=4", "roles.patient.kind=scripted", "env.max_turns=2")
        return f"model={fixture('tiny_model')}", *roles, "data.max_prompt_length=2048"
    if experiment == "medserl":
        (folder / "MEDEC").symlink_to(fixture("real_data") / "medec")
        roles = ("roles.injector.max_tokens=4", "roles.assessor.max_tokens=4")
        return f"model={fixture('tiny_model')}", *roles, "data.max_prompt_length=4096"
    kind, more = "qwen2_5_vl", ["roles.reader.max_tokens=4"]
    if experiment == "radvlm_grpo":
        kind, sets = "llava_onevision", folder / "GROUNDING_SETS/ms-cxr"
        lines = ["dicom_id,category_name,label_text,path,x,y,w,h,image_width,image_height,split"]
        for n in CASES:
            scan(sets, path := f"files/p10/p10{n}/s{n}/{n}.png", n)
            lines.append(f"{n},Edema,haze,{path},{n},5,20,20,84,56,{('train', 'val', 'test')[n % 3]}")
        put(sets / "MS_CXR_Local_Alignment_v1.1.0.csv", "\n".join(lines))
    elif experiment == "comparative_r1":
        labelled = ((scan(folder, f"Case{n}_1.png", n), ("benign", "malignant")[n % 2]) for n in CASES)
        rows = ({"images": [file], "answer": {"label": label}, "split": "0"} for file, label in labelled)
        put(folder / "all.jsonl", "\n".join(map(json.dumps, rows)))
    else:
        lines = (f"{scan(folder, f'{n}.png', n)},A nodule of {n} mm.,Nodule." for n in CASES)
        put(folder / "reports.csv", "\n".join(["image,findings,impression", *lines]))
        more.append(fixture("scorers")[1])
    return f"model={fixture('vision_model')(kind)}", *more


@pytest.mark.parametrize("experiment", EXPERIMENTS)
def test_the_data_is_built_and_trained_on(experiment, medrl, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    calls = [call[1:] for call in recorded(ROOT / "docs/coming-from.md", tmp_path)]
    sections = {
        train[1].removeprefix("experiment="): (build, train)
        for build, train in zip(calls[::2], calls[1::2], strict=True)
    }
    assert tuple(sections) == EXPERIMENTS
    build, train = sections[experiment]
    (folder := Path("PATH/TO")).mkdir(parents=True)
    small = downloads(experiment, folder, request)
    status, printed = medrl(*build)
    assert status == 0, printed
    run = Run(tmp_path, *train, *SHORT, *small, "trainer.val_before_train=false").succeeded()
    assert (run.series("train/failed"), max(run.series("actor/log_prob_gap_max")) < 1e-3) == ([0], True)
