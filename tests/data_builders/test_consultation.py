import json
from collections import Counter, defaultdict

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from data_builders.loader import load_dialogues
from envs.consultation.case import ConsultationCase
from envs.consultation.patient import DOES_NOT_KNOW, scripted_answer
from envs.consultation.replies import Question, Verdict, parse_move, write_move
from rewards.diagnosis import gives_away

SPLITS = ("train", "val", "test")


def rows(folder, split):
    file = folder / f"{split}.parquet"
    return pq.read_table(file).to_pylist() if file.exists() else []


def cases(folder, *splits):
    return [ConsultationCase.from_row(row) for split in splits or SPLITS for row in rows(folder, split)]


@pytest.fixture
def build(medrl, tmp_path):
    def call(source, path, *flags):
        status, printed = medrl("data", source, "--data_path", path, "--output_dir", tmp_path / "out", *flags)
        assert status == 0, printed
        return tmp_path / "out"

    return call


@pytest.mark.parametrize(
    ("source", "file", "count"),
    [
        ("mtmeddialog", "MTMedDialog_sft_train.parquet", 745),
        ("agentclinic", "agentclinic_medqa_extended.jsonl", 161),
        ("mediq", "all_craft_md.jsonl", 105),
    ],
)
def test_real_sets_import_whole_and_split_by_patient(build, real_data, source, file, count):
    out = build(source, real_data / source / file)
    assert len(cases(out)) == count
    patients = [{case.patient for case in cases(out, split)} for split in SPLITS]
    assert all(patients)
    assert sum(map(len, patients)) == len(set.union(*patients))
    for split in SPLITS:
        assert [row["extra_info"] for row in rows(out, f"sft_{split}")] == [
            row["extra_info"] for row in rows(out, split)
        ]
    for _, turns in load_dialogues([out / "sft_train.parquet"]):
        moves = [parse_move(turn.content) for turn in turns if turn.train]
        assert all(isinstance(move, Verdict) or move.single for move in moves)
        assert "Decide next action" not in turns[1].content
    for case in cases(out):
        assert not (
            case.named and any(gives_away(str(f), case.ground_truth.diagnosis, case.complaint) for f in case.facts)
        )


def table(path, count=20):
    lines = [f"Cough {n},Fever of 39.5 C. Dr. Li saw me; No rash,Pneumonia,p{n // 2},chest" for n in range(count)]
    path.write_text("\n".join(["complaint,facts,diagnosis,patient,category", *lines]))
    return path


def test_a_users_table(build, tmp_path):
    out = build("consultation", table(tmp_path / "mine.csv"))
    case = cases(out)[0]
    assert [fact.text for fact in case.facts] == ["Fever of 39.5 C.", "Dr. Li saw me", "No rash"]
    assert (case.named, case.group) == (True, "chest")
    assert [set(Counter(c.patient for c in cases(out, split)).values()) for split in SPLITS] == [{2}] * 3
    assert [len(rows(out, split)) for split in SPLITS] == [16, 2, 2]
    row = rows(out, "val")[1]
    assert "Pneumonia" not in json.dumps(row["prompt"])
    assert (row["ability"], row["extra_info"]["split"], row["extra_info"]["index"]) == ("consultation", "val", 1)


def test_a_failed_build_names_the_row_and_leaves_the_last_one_whole(build, medrl, tmp_path):
    out = build("consultation", table(tmp_path / "mine.csv"))
    before = {file.name: file.read_bytes() for file in out.iterdir()}
    (tmp_path / "mine.csv").write_text("complaint,facts,diagnosis\na,b,c\nd,e,\n")
    status, printed = medrl("data", "consultation", "--data_path", tmp_path / "mine.csv", "--output_dir", out)
    assert status == 2
    assert "mine.csv, line 3: diagnosis" in printed
    assert {file.name: file.read_bytes() for file in out.iterdir()} == before


def test_a_rebuild_leaves_no_stale_split(build, tmp_path):
    build("consultation", table(tmp_path / "mine.csv"))
    out = build("consultation", tmp_path / "mine.csv", "--test_share", 0)
    assert not list(out.glob("*test*"))


def test_files_that_we_did_not_build_are_not_overwritten(medrl, tmp_path):
    (tmp_path / "train.parquet").write_text("precious")
    assert medrl("data", "sample", "--output_dir", tmp_path)[0] == 2
    assert (tmp_path / "train.parquet").read_text() == "precious"


def test_mtmeddialogs_three_files_merge_by_case_and_keep_the_test_split(build, tmp_path):
    def known(name):
        pairs = [{"doctor_question": ["Fever?"], "patient_response": ["Yes,", "since Monday."]}]
        pairs.append({"doctor_question": ["Rash?"], "patient_response": None})
        return {
            "ground_truth": {"diagnosis": f"You have {name}.", "recommendation": "Rest."},
            "patient_information": pairs,
        }

    opening = "Patient's description: Cough\nDecide next action: go on"
    spoken = [
        write_move("a", Question("Fever? Rash?")),
        write_move("b", Question("Since when?")),
        write_move("c", Verdict("flu", "Rest.")),
        write_move("d", Verdict("cold", "Tea.")),
    ]
    prompt, turns = [{"role": "system", "content": "theirs"}, {"role": "user", "content": opening}], []
    for response in spoken:
        turns.append({"prompt": list(prompt), "response": response, "reward_model": known("flu")})
        prompt += [{"role": "assistant", "content": response}, {"role": "user", "content": "Yes."}]
    chatml = [{"role": "user", "content": f"<|im_start|>user\n{opening}<|im_end|>"}]
    whole = [
        {"prompt": chatml, "reward_model": known(name) | {"enhanced_description": "I smoke."}}
        for name in ("flu", "croup")
    ]
    test = {"self_report": "Cough", "diagnosis": "You have asthma.", "recommendation": "Inhale.", "category": "Lung"}
    test |= {"dialogue": [{"question": "Wheeze?", "response": ["At night."]}], "enhanced_description": "I am 9."}
    folder = tmp_path / "in"
    folder.mkdir()
    for name, content in (("sft_train", turns), ("sft_val", turns[:2]), ("rl", whole)):
        pq.write_table(pa.Table.from_pylist(content), folder / f"{name}.parquet")
    (folder / "test.json").write_text(json.dumps([test]))

    out = build("mtmeddialog", folder, "--val_share", 0)
    flu, croup = cases(out, "train")
    [held_out] = cases(out, "test")
    assert [str(fact) for fact in flu.facts] == ["Fever? Yes, since Monday.", "I smoke."]
    assert (croup.complaint, held_out.group, str(held_out.facts[0])) == ("Cough", "Lung", "Wheeze? At night.")
    [(_, dialogue)] = load_dialogues([out / "sft_train.parquet"])
    replies = [(turn.content, turn.train) for turn in dialogue if turn.role == "assistant"]
    assert replies == list(zip(spoken[:3], [False, True, True], strict=True))


@pytest.mark.parametrize("flags", [(), ("--easy",)])
def test_the_sample_needs_the_right_question_and_holds_its_wordings_out(medrl, tmp_path, flags):
    from data_builders.consultation.sample import PRESENTATIONS

    assert medrl("data", "sample", "--output_dir", tmp_path, *flags)[0] == 0
    assert json.loads((tmp_path / "manifest.json").read_text())["synthetic"]
    wordings = [{case.complaint for case in cases(tmp_path, split)} for split in SPLITS]
    assert sum(map(len, wordings)) == len(set.union(*wordings))

    by_group, by_answer = defaultdict(Counter), defaultdict(set)
    for case in cases(tmp_path):
        by_group[case.group][case.ground_truth.diagnosis] += 1
        for presentation in PRESENTATIONS:
            answer = scripted_answer(presentation.question, case)
            assert (answer != DOES_NOT_KNOW) == (presentation.category == case.group)
            by_answer[answer].add(case.ground_truth.diagnosis)
    assert all(len(counts) == 2 and len(set(counts.values())) == 1 for counts in by_group.values())
    assert all(len(diseases) == 1 for answer, diseases in by_answer.items() if answer != DOES_NOT_KNOW)
