import json

import pytest

from tests.verl_ext.stack.runs import Run

pytestmark = pytest.mark.stack

# A random model keeps no format, so its words are put into one.
CODE = """
from envs.core.chat import Reply
from envs.report.env import Report
from envs.report.replies import write

class Formatted(Report):
    async def play(self, case, episode):
        open_chat = episode.chat
        def chat(*arguments, **options):
            opened = open_chat(*arguments, **options)
            ask = opened.ask
            async def formatted(*arguments, **options):
                said = (await ask(*arguments, **options)).text.replace("<", "")
                return Reply(write(f"There is no effusion. {said}", "I see no effusion here", case.impression))
            opened.ask = formatted
            return opened
        episode.chat = chat
        await super().play(case, episode)

def length(case, chat):
    return len(chat.messages[-1].content)
"""


def test_radgraph_chexbert_and_a_users_reward_through_the_trainer(medrl, vision_model, scorers, tmp_path):
    (tmp_path / "mine.py").write_text(CODE)
    medrl("data", "sample", "--task", "report", "--cases", 20, "--output_dir", tmp_path / "data")
    run = Run(
        tmp_path,
        "train",
        "experiment=report",
        "env.name=mine.py:Formatted",
        "env.custom_rewards.length={function:mine.py:length,weight:0.01}",
        scorers[1],
        f"model={vision_model('qwen2_5_vl')}",
        "data={train_files:data/train.parquet,val_files:data/val.parquet,train_batch_size:4}",
        "roles.reader.max_tokens=5",
        "actor_rollout_ref={rollout:{n:3,top_p:0.9,top_k:50},model:{lora_rank:2}}",
        "trainer={total_training_steps:2,val_before_train:false}",
    )
    run.past_step(1).kill("ray::Host").succeeded()
    assert "The server of the scorers died, and is being restarted" in run.console
    assert run.series("train/failed") == [0, 0]
    for part in ("format_cxr", "accuracy_cxr", "length"):
        assert min(run.series(f"train/reward/{part}")) > 0
    assert len(run.series("train/reward/coherence_cxr")) == 2  # Random labels mostly contradict each other.
    assert min(run.series("actor/grad_norm")) > 0
    summary = json.loads((run.folder / "summary.json").read_text())
    for figures in (summary["metrics"], summary["baselines"]["fixed_report"]):
        assert {"entity_f1_partial/radgraph", "pathology_f1_macro5/chexbert", "bleu4"} <= set(figures)
        assert not [name for name in figures if "rules" in name]
    assert "env.scorers.radgraph.weights" in json.loads((run.folder / "run.json").read_text())["fingerprints"]
