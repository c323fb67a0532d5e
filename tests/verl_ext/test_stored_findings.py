"""What `medrl export` and `medrl report` say of a run that a released MedRL stored, with its figures replaced."""

import json
from pathlib import Path

import pytest

from tests.released.test_released import home  # noqa: F401
from verl_ext.runs.run_folder import append_lines, read_lines

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("home")]


def rewrite(file, lines):
    file.unlink()
    append_lines(file, lines)


def test_a_warm_start_that_knows_its_cases_is_named_at_export_and_in_the_report(medrl):
    metrics, episodes = Path("rl/metrics.jsonl"), Path("rl/interactions.jsonl")
    flat = [{"step": step, "train/reward": 10, "train/flat_groups": 1} for step in range(1, 6)]
    rewrite(metrics, [{"step": 0, "val/reward": 2}, *flat])
    unanswered = [{key: line[key] for key in line if key != "final_answer"} for line in read_lines(episodes)]
    rewrite(episodes, [line | {"reward": 10 if line["split"] == "train" else 2} for line in unanswered])
    status, printed = medrl("export", "rl", "out")
    assert status == medrl("report", "rl")[0] == 0
    for said in (printed, Path("rl/report.html").read_text()):
        assert "knew its training cases by heart" in said and "validation is at only 2.000" in said


def test_a_model_card_has_no_name_that_came_from_the_users_folder(medrl):
    manifest, progress = Path("data/consultation/manifest.json"), Path("rl/checkpoints/global_step_2/progress.json")
    own = {"source": "ward_7", "synthetic": False, "credit": "The user's own boxes."}
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | own))
    progress.write_text(progress.read_text().replace('"rouge1"', '"map50/ward_7"').replace('"rouge2"', '"map50"'))
    assert "ward_7" in progress.read_text() and medrl("export", "rl", "out")[0] == 0
    card = Path("out/README.md").read_text()
    assert "ward_7" not in card and "| map50 " in card and "the user's own" in card
