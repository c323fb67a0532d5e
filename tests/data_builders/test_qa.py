"""`medrl data qa`. The small files here are model-written, in the layouts of the public sets."""

import json
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from data_builders.loader import load_cases, load_dialogues
from envs.core import Reply
from envs.qa.replies import is_right, read_answer
from tests.envs.one_turn import env_of
from tests.images import encoded
from verl_ext.runs.run_folder import read_lines


@pytest.fixture
def build(medrl, tmp_path):
    """Return each split's cases, or the error."""

    def run(source, *options, name="in.jsonl"):
        if isinstance(source, list | str):
            text = source if isinstance(source, str) else "\n".join(map(json.dumps, source))
            (source := tmp_path / name).write_text(text)
            options = ("--val_share", "0", "--test_share", "0", *options)
        status, run.printed = medrl("data", "qa", "--data_path", source, "--output_dir", tmp_path / "out", *options)
        if status:
            assert status == 2
            return run.printed
        files, env = sorted((tmp_path / "out").glob("[tv]*.parquet")), env_of("experiment=qa")
        return {file.stem: [case for _, case in load_cases([str(file)], env, verify=True)] for file in files}

    return run


def right_option(case):
    return case.options[case.letters.index(case.ground_truth)]


ROW = {"question": "Which?"}
OPTIONS = {"A": "Gout", "B": "None", "C": "NA"}


@pytest.mark.parametrize(
    "row",
    [
        {"options": OPTIONS, "answer": "None", "answer_idx": "B"},
        {"id": "x", "label": ["B"], "question": "Which?\nAnswer Choices: (A) Gout (B) None (C) NA"},
        {"options": list(OPTIONS.values()), "answer": "None"},
        {"options": json.dumps(OPTIONS), "answer": "b"},
        {"question": "Which?\nA. Gout\nB. None\nC. NA", "answer": "B"},
        {"question": "Which? Options: A) Gout B) None C) NA", "options": OPTIONS, "answer": "B"},
        {"options": "Gout|None|NA", "answer": "B. None"},
        {"choices": "A. Gout\nB. None\nC. NA", "answer": "(B)"},
        {"options": [{"key": key, "value": text} for key, text in OPTIONS.items()], "answer": "B"},
    ],
)
def test_options_are_read_in_each_form(build, row):
    [case] = build([ROW | row])["train"]
    assert (case.question, case.options, case.ground_truth) == ("Which?", ("Gout", "None", "NA"), "B")


def medmcqa(*numbers):
    return [ROW | dict(zip(("opa", "opb", "opc", "opd"), "wxyz", strict=True), cop=each) for each in numbers]


def test_medmcqas_numbering_is_never_guessed(build):
    assert [right_option(case) for case in build(medmcqa(1, 4))["train"]] == ["w", "z"]
    assert [right_option(case) for case in build(medmcqa(0, 1))["train"]] == ["w", "x"]
    assert "--answer_format from_0 or --answer_format from_1" in build(medmcqa(1, 3))
    assert right_option(build(medmcqa(1, 3), "--answer_format", "from_1")["train"][0]) == "w"
    assert "line 2: the answer '4' names none" in build(medmcqa(0, 4))


def test_an_answer_that_is_a_letter_and_another_options_text_is_refused(build):
    assert "may name either of two options" in build([ROW | {"options": ["O", "A", "B"], "answer": "B"}])


def test_a_table_may_mix_kinds_images_and_ways_to_name_an_option(build, tmp_path):
    Image.effect_noise((40, 40), 50).save(tmp_path / "a.png")
    table = """question;Option A;Option B;answer;lower;upper;image;also accepted
        1;w;x;B;;;;
        2;w;None;None;;;a.png;
        3;;;Yes;;;;
        4;;;2,5;2,4;2,6;;
        5;;;23.09.2014;;;;
        6;;;34 weeks and 3 days;;;;
        7;;;Right lung;;;a.png;RUL|right side"""
    cases = build(table, name="in.csv")["train"]
    assert [(case.kind, case.ground_truth, hasattr(case, "images")) for case in cases] == [
        *(("choice", "B", False), ("choice", "B", True), ("yes_no", "yes", False), ("number", "2.5", False)),
        *(("date", "09/23/2014", False), ("weeks", "34 weeks and 3 days", False), ("text", "Right lung", True)),
    ]
    assert (cases[3].upper, cases[6].also_accepted, cases[1].patient) == (2.6, ("RUL", "right side"), cases[6].patient)
    dialogues = load_dialogues([str(tmp_path / "out/sft_train.parquet")])
    assert [len(turns[0].images) for _, turns in dialogues] == [0, 1, 0, 0, 0, 0, 1]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"answer": "01/02/2024"}, "the day or the month may come first"),
        ({"answer": "1,234"}, "decimals or thousands"),
        ({"answer": 5, "lower": 6, "upper": 7}, "outside its own limits"),
        ({"answer": 5, "lower": 4}, "limits come in pairs"),
        ({"answer": ""}, "it has no answer"),
        ({"answer": "E", "options": ["w", "x"]}, "names none of the options"),
        ({"answer": "x", "image": "gone.png"}, "does not exist"),
        ({"answer": "B", "first": "w", "second": "x"}, "no options were found"),
        ({"reply": "x"}, "no column answer"),
    ],
)
def test_a_bad_row_is_named(build, row, cause):
    printed = build([ROW | row])
    assert "line 1" in printed and cause in printed


def test_a_date_or_a_number_may_be_spelt_in_other_ways(build):
    spelt = ("2014/09/23", "23 Sep 2014", "2014-09-23 00:00:00", "\N{MINUS SIGN}2,5")
    found = [case.ground_truth for case in build([ROW | {"answer": each} for each in spelt])["train"]]
    assert found == [*["09/23/2014"] * 3, "-2.5"]


def test_true_and_y_are_yes(build):
    for answers in (("TRUE", "false"), ("Y", "n")):
        assert [case.ground_truth for case in build([ROW | {"answer": each} for each in answers])["train"]] == [
            "yes",
            "no",
        ]


def test_a_hub_copy_may_embed_its_images_share_them_and_withhold_answers(build, tmp_path):
    (folder := tmp_path / "hub").mkdir()
    row = ROW | {"image": {"bytes": encoded(Image.effect_noise((40, 40), 50)), "path": None}, "answer": "no"}
    for split in ("train", "test"):
        pq.write_table(pa.Table.from_pylist([row]), folder / f"{split}-00000-of-00001.parquet")
    (folder / "test.jsonl").write_text(json.dumps(medmcqa(-1)[0]))
    built = build(folder, "--val_share", "0", "--allow_overlap")
    assert built["train"][0].read_images() == built["test"][0].read_images()
    assert "1 train case(s) repeat" in build.printed and "test.jsonl is left out: it has no answers" in build.printed


def test_a_folders_names_give_the_splits_unless_one_table_only_has_such_a_word(build, tmp_path):
    for names, splits in ((["dev", "test"], ["test", "val"]), (["blood_test"], ["train"])):
        (folder := tmp_path / names[0]).mkdir()
        for name in names:
            (folder / f"{name}.csv").write_text(f"question,answer\nWhich {name}?,gout\n")
        assert list(build(folder, "--val_share", "0", "--test_share", "0")) == splits


def test_slake_keeps_its_splits_and_can_be_filtered(build, tmp_path):
    (tmp_path / "slake/imgs/x").mkdir(parents=True)
    for name in ("train", "validate", "test"):
        Image.effect_noise((40, 40), 50).save(tmp_path / f"slake/imgs/x/{name}.jpg")
        row = ROW | {"img_name": f"x/{name}.jpg", "answer": "No", "answer_type": "CLOSED", "qid": 1, "q_lang": "en"}
        (tmp_path / f"slake/{name}.json").write_text(json.dumps([row, row | {"q_lang": "zh", "qid": 2}]))
    built = build(tmp_path / "slake", "--where", "q_lang=en")
    assert {split: [case.id for case in cases] for split, cases in built.items()} == {
        "train": ["train-1"],
        "val": ["validate-1"],
        "test": ["test-1"],
    }


def test_predictions_need_no_answers(medrl, api, tmp_path):
    (tmp_path / "new.csv").write_text("question,options,kind\nWhich?,w|x,\nHow many?,,number\n")
    api.answer = lambda body: "The answer is x" if "Which?" in body["messages"][0]["content"] else r"\boxed{3}"
    policy = ("experiment=qa", f"policy.url={api.url}", "policy.model=m")
    assert medrl("predict", *policy, "--data_path", tmp_path / "new.csv", "--output", tmp_path / "out.jsonl")[0] == 0
    assert [(line["answer"], line.get("option")) for line in read_lines(tmp_path / "out.jsonl")] == [
        ("B", "x"),
        ("3.0", None),
    ]


def test_the_public_text_sets_import_whole_and_their_right_answers_are_right(build, real_data, tmp_path, medrl):
    cases = [case for own in build(real_data / "qa").values() for case in own]
    assert Counter(case.id.partition("-")[0] for case in cases) == {
        **{"medcalc_test_data": 110, "medmcqa_input": 300, "medqa_input": 300},
        **{"medxpertqa_text_input": 120, "ori_pqal": 1000},
    }
    assert {len(case.options) for case in cases} == {0, 4, 10}
    for case in cases:
        forms = ["<answer>{0}</answer>", "The answer is {0}.", *["{0}. {1}", "({0}) {1}"] * bool(case.options)]
        for form in forms:
            said = form.format(case.ground_truth, case.options and right_option(case))
            assert is_right(read_answer(Reply(said), case), case), said
    status, printed = medrl(
        "audit",
        "experiment=qa",
        f"data.train_files={tmp_path}/out/train.parquet",
        "data.val_max_samples=300",
        f"run_dir={tmp_path}/audit",
    )
    assert status == 0, printed


def test_always_yes_scores_0_552_on_pubmedqa(build, real_data, medrl, api, tmp_path):
    built = build(real_data / "qa/ori_pqal.json")
    conclusions = {
        name: each["LONG_ANSWER"] for name, each in json.loads((real_data / "qa/ori_pqal.json").read_text()).items()
    }
    assert not any(conclusions[case.id] in case.context for case in built["test"])
    api.answer = lambda _: "Yes."
    settings = (f"policy.url={api.url}", "policy.model=m", f"data.train_files={tmp_path}/out/train.parquet")
    assert medrl("eval", "experiment=qa", *settings, f"run_dir={tmp_path}/run")[0] == 0
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert (summary["episodes"], summary["metrics"]["accuracy"]["mean"]) == (500, 0.552)
    assert summary["baselines"]["commonest_answer"]["accuracy"] == 0.552
    assert summary["metrics"]["macro_f1"]["mean"] == pytest.approx(2 * 276 / (276 + 500) / 3)


def test_vqa_rad_keeps_its_test_split_and_trains_on_none_of_its_images(build, real_data):
    built = build(real_data / "vqa_rad")
    train, test = (json.loads((real_data / f"vqa_rad/{name}set.json").read_text()) for name in ("train", "test"))
    held_out = {row["image_name"] for row in test}
    held_out |= {case.patient for case in built["val"]}
    assert len(built["train"]) == sum(row["image_name"] not in held_out for row in train)
    assert Counter(case.group for case in built["test"]) == {"closed": 272, "open": 179}
    closed = Counter(case.ground_truth for case in built["test"] if case.group == "closed")
    assert (closed["yes"], closed["no"]) == (118, 133)
    assert not {case.patient for case in built["train"]} & {case.patient for case in built["val"]}
    assert all(is_right(read_answer(Reply(case.ground_truth), case), case) for own in built.values() for case in own)
