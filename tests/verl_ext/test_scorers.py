import asyncio
import csv
import importlib.util
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from envs.core import RoleFailed
from rewards.reports.agreement import LEVELS, entity_f1
from rewards.reports.reading import PATHOLOGIES, Reading
from tests import tiny_scorers
from verl_ext.planning.compose import compose_config
from verl_ext.planning.tasks import fetch_scorers, scoring_models
from verl_ext.scorers.host import Client, Host
from verl_ext.scorers.reports import entities_of

TEXTS = ["There is no effusion. The Heart is big.", "The heart is big. There is a Mass, and no effusion.", "No."]
ODD = ["", " \n", "\\n", "\u200b\x00", "\ud800", "右侧胸腔积液", "heart is big " * 400, "a" * 5000]


def hosted(*overrides):
    config, problems = compose_config(["experiment=report", "hardware=cpu", *overrides])
    assert not problems
    fetch_scorers(config, "eval")
    host = Host(scoring_models(config, "train"))
    host.ready()
    return host


@pytest.fixture(scope="module")
def host(scorers):
    return hosted(scorers[1])


def test_transformers_still_lacks_what_the_patch_puts_back(scorers):
    tokenizer = AutoTokenizer.from_pretrained(scorers[0] / "bert")
    assert not hasattr(tokenizer, "encode_plus")
    assert not hasattr(tokenizer, "build_inputs_with_special_tokens")


def test_our_three_levels_are_those_of_radgraphs_own_f1(host, scorers):
    from radgraph import F1RadGraph

    theirs = F1RadGraph("all", tiny_scorers.KIND, model_cache_dir=str(scorers[0]), cuda=-1)
    said, truth = (reading.entities for reading in host.read("radgraph", TEXTS[:2]))
    wanted, *_ = theirs(refs=TEXTS[1:2], hyps=TEXTS[:1])
    assert [entity_f1(said, truth, level) for level in LEVELS] == pytest.approx(wanted)
    assert len(set(wanted)) == 3


def test_radgraphs_published_annotation_is_understood(real_data):
    known = json.loads((real_data / "scorer_examples/radgraph_readme_expected.json").read_text())
    assert [(e.tokens, e.kind, e.status, e.relations) for e in entities_of(known["annotation"]["output"]["0"])] == [
        ("pneumothorax", "observation", "absent", ()),
        ("chest", "anatomy", "present", ()),
        ("tube", "observation", "present", (("located_at", "chest"),)),
    ]


@pytest.mark.parametrize("name", ["radgraph", "chexbert"])
def test_odd_texts_are_read_and_shift_no_others(host, name):
    alone = [host.read(name, [text])[0] for text in TEXTS]
    assert alone[0] != alone[1]
    together = host.read(name, [TEXTS[0], *ODD, *TEXTS[1:]])
    assert [together[0], *together[len(ODD) + 1 :]] == alone


def test_chexberts_heads_and_classes_have_their_published_order(scorers, tmp_path):
    stored = torch.load(scorers[0] / "chexbert.pth")
    for head in range(14):
        stored["model_state_dict"][f"module.linear_heads.{head}.bias"][{1: 1, 4: 2, 9: 3, 13: 1}.get(head, 0)] = 1e4
    torch.save(stored, tmp_path / "chexbert.pth")
    [reading] = hosted(scorers[1], f"env.scorers.chexbert.weights={tmp_path}").read("chexbert", ["No."])
    wanted = {"Cardiomegaly": "present", "Edema": "absent", "Pleural Effusion": "uncertain", "No Finding": "present"}
    assert reading.labels == wanted


def test_the_hubs_files_are_fetched_and_unpacked(host, scorers, tmp_path, monkeypatch):
    files = {"chexbert.pth": scorers[0] / "chexbert.pth"}
    files["radgraph-xl.tar.gz"] = tiny_scorers.packed(scorers[0], tmp_path / "blob")
    hub = {("StanfordAIMI/RRG_scorers", name): str(file) for name, file in files.items()}
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *which: hub[which])
    monkeypatch.setattr("huggingface_hub.cached_assets_path", lambda *_: tmp_path)
    fetched = hosted(f"env.scorers={{entities:radgraph,pathologies:chexbert,chexbert:{{bert:'{scorers[0]}/bert'}}}}")
    for name in ("radgraph", "chexbert"):
        assert fetched.read(name, TEXTS) == host.read(name, TEXTS)


def without_a_head(folder):
    stored = torch.load(folder / "chexbert.pth")
    del stored["model_state_dict"]["module.linear_heads.13.bias"]
    torch.save(stored, folder / "chexbert.pth")


def badly_packed(folder):
    shutil.rmtree(folder / "radgraph-xl")
    (folder / "radgraph-xl.tar.gz").write_text("<html>")


@pytest.mark.parametrize(
    ("harm", "complaint"),
    [
        (without_a_head, "linear_heads.13.bias"),
        (badly_packed, "Cannot unpack"),
        (lambda folder: (folder / "chexbert.pth").unlink(), "env.scorers.chexbert.weights: there is no"),
        (lambda folder: (folder / "radgraph-xl/weights.th").unlink(), "has no weights.th"),
        (lambda folder: (folder / "radgraph-xl/weights.th").write_text("x"), "Point env.scorers.radgraph.weights"),
        ("env.scorers.radgraph.model_type=modern-radgraph-xl", "Use radgraph-xl"),
        ("env.scorers.chexbert.weights=StanfordAIMI/absent", "hf auth login"),
        ("env.scorers.gpu=true", "needs hardware=gpu"),
    ],
)
def test_a_scorer_that_cannot_load_stops_the_check(
    medrl, vision_model, scorers, tmp_path, monkeypatch, harm, complaint
):
    monkeypatch.setattr("huggingface_hub.cached_assets_path", lambda *_: tmp_path)
    folder = shutil.copytree(scorers[0], tmp_path / "copy")
    settings = [scorers[1].replace(str(scorers[0]), str(folder)), f"model={vision_model('idefics3')}"]
    settings.append(harm) if isinstance(harm, str) else harm(folder)
    medrl("data", "sample", "--task", "report", "--cases", 20, "--output_dir", tmp_path / "data")
    files = f"data={{train_files:{tmp_path}/data/train.parquet,val_files:{tmp_path}/data/val.parquet}}"
    status, printed = medrl("check", "experiment=report", "hardware=cpu", files, *settings)
    assert (status, complaint in printed) == (2, True), printed


def test_a_missing_package_is_named_with_its_extra(medrl, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *more: None if name == "radgraph" else find(name, *more)
    )
    status, printed = medrl("audit", "experiment=report", "env.scorers.entities=radgraph")
    assert (status, ".[radgraph]" in printed) == (2, True)


def test_texts_are_batched_read_once_and_fail_alone(monkeypatch):
    monkeypatch.setattr("verl_ext.scorers.host._REPLIES", 1)
    batches = []

    async def read(texts):
        batches.append(texts)
        if "bad" in texts:
            raise ValueError("unreadable")
        return [Reading(labels={text: "present"}) for text in texts]

    async def step(*texts):
        return await asyncio.gather(*(client(text, text == "reference") for text in texts), return_exceptions=True)

    client, texts = Client("model", read, batch_size=3), ["reference", "a", "a", "b", "c"]
    assert [list(each.labels) for each in asyncio.run(step(*texts))] == [[text] for text in texts]
    good, bad, _ = asyncio.run(step("d", "bad", "reference"))
    assert batches == [["reference", "a", "b"], ["c"], ["d", "bad"], ["d"], ["bad"]]
    assert (list(good.labels), type(bad), str(bad)) == (["d"], RoleFailed, "model failed: ValueError: unreadable")


@pytest.mark.skipif("MEDRL_SCORERS" not in os.environ, reason="MEDRL_SCORERS names no folder with the real weights")
def test_the_real_weights_give_their_makers_answers(real_data):
    folder = Path(os.environ["MEDRL_SCORERS"]).resolve()
    files = f"radgraph:{{weights:'{folder}'}},chexbert:{{weights:'{folder}'}}"
    real = hosted(f"env.scorers={{entities:radgraph,pathologies:chexbert,{files}}}")
    known = json.loads((real_data / "scorer_examples/radgraph_readme_expected.json").read_text())["f1"]
    pairs = list(zip(real.read("radgraph", known["hyps"]), real.read("radgraph", known["refs"]), strict=True))
    means = [sum(entity_f1(a.entities, b.entities, level) for a, b in pairs) / len(pairs) for level in LEVELS]
    assert means == pytest.approx(known["mean_simple_partial_complete"])
    with (real_data / "scorer_examples/chexpert_labeler_expected.csv").open() as file:
        rows = list(csv.DictReader(file))
    # The answers are those of the labeller that CheXbert learned from, so only the plainest are asked of it.
    for row, reading in zip(rows, real.read("chexbert", [row["Reports"] for row in rows]), strict=True):
        assert {name for name in PATHOLOGIES[:-1] if row[name] == "1.0"} <= set(reading.positives)
        assert not {name for name in PATHOLOGIES if row[name] == "0.0"} & set(reading.positives)
