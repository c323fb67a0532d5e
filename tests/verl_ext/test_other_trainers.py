"""Other trainers' keys and files lead to ours. stack/test_coming_from.py runs the page's commands."""

import re
from pathlib import Path

import pytest

from verl_ext.planning.compose import compose_config
from verl_ext.planning.rules import ignored_reward_problems, known_keys

KEYS = known_keys()
DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("trainer", KEYS)
def test_the_page_and_the_errors_name_the_same_overrides_and_those_exist(trainer):
    section, table = (
        (DOCS / page).read_text().partition(f"\n## {trainer}\n")[2].partition("\n## ")[0]
        for page in ("coming-from.md", "reference/other-trainers.md")
    )
    rows = re.findall(r"^\| (`.*`) \| `(.*)` \|$", table, re.MULTILINE)
    assert {key.strip("`"): ours for keys, ours in rows for key in keys.split(", ")} == KEYS[trainer]
    [experiment] = re.findall(r"experiment=\w+", section)
    assert compose_config([experiment, *KEYS[trainer].values()])[1] == []
    config, problems = compose_config([experiment, *(f"{key}=1" for key in KEYS[trainer])])
    problems += ignored_reward_problems(config, KEYS[trainer])  # veRL has some of the keys too.
    assert [re.search(r"for example (\S+)\. See", problem)[1] for problem in problems] == list(KEYS[trainer].values())


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["train", "--num_generations", "8"], "for example actor_rollout_ref.rollout.n=8"),
        (["sft", "--learning_rate=1e-4"], "for example optim.lr=1e-6"),
        (["check", "--sft", "--lora_rank", "8"], "For `medrl sft`, write for example model.lora_rank=8"),
        (["eval", "temperature=1"], "For `medrl train`"),
        (["sft", "lora_rank=8"], "for example model.lora_rank=8"),
        (["train", "worker.actor.padding_free=true"], "belongs to Comparative-R1 (EasyR1)"),
    ],
)
def test_flags_sft_and_unlisted_keys_get_advice_too(medrl, arguments, advice):
    status, printed = medrl(*arguments, "experiment=report")
    assert (status, advice in printed, "Did you mean" in printed) == (2, True, False), printed


def test_doctoragents_own_file_names_its_builder(medrl, real_data):
    file = real_data / "mtmeddialog/MTMedDialog_sft_train.parquet"
    for command in (["check"], ["check", "--sft"]):
        status, printed = medrl(*command, "experiment=consultation", f"data.train_files={file}")
        assert (status, "`medrl data mtmeddialog --data_path FILE`" in printed) == (2, True), printed


@pytest.mark.parametrize(
    ("given", "advice"),
    [("reward_model.enable=true", "has no effect"), ("custom_reward_function.path=mine.py", "env.custom_rewards")],
)
def test_a_reward_that_verls_earlier_keys_name_is_not_ignored(medrl, given, advice):
    status, printed = medrl("check", "experiment=consultation", given)
    assert (status, advice in printed) == (2, True), printed
