import csv
import json
from collections import Counter, defaultdict

import pyarrow.parquet as pq
import pytest

from data_builders.loader import load_dialogues
from envs.core import Reply
from envs.selfplay import known_edits, referee
from envs.selfplay.case import Edit, Label, NoteCase, as_text
from envs.selfplay.replies import read_edits, read_verdict
from envs.selfplay.vcf import Filter

SPLITS = ("train", "val", "test")
HISTORY = "A man of 61 has had a cough and a fever for three days, after a long flight home. Crackles are heard."
MEDEC_ROW = {
    "Text ID": "uw-1",
    "Sentences": "0 He has a\n1 cough. Sodium\n140 mEq/L\n2 He is given aspirin.",
    "Error Flag": "1",
    "Error Type": "pharmacotherapy",
    "Error Sentence ID": "2",
    "Error Sentence": "He is given aspirin.",
    "Corrected Sentence": "He is given amoxicillin.",
}


def cases(folder, splits=SPLITS):
    files = [folder / f"{split}.parquet" for split in splits if (folder / f"{split}.parquet").exists()]
    return [NoteCase.from_row(row) for file in files for row in pq.read_table(file).to_pylist()]


def write(file, *rows):
    file.parent.mkdir(exist_ok=True)
    if file.suffix == ".jsonl":
        file.write_text("\n".join(map(json.dumps, rows)))
        return file
    with file.open("w", newline="") as out:
        writer = csv.DictWriter(out, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return file


@pytest.fixture
def build(medrl, tmp_path):
    def call(source, path, *flags, status=0):
        ended, printed = medrl("data", source, "--data_path", path, "--output_dir", tmp_path / "out", *flags)
        assert ended == status, printed
        return printed if status else tmp_path / "out"

    return call


def test_medec_imports_whole_with_its_twins_together_and_most_errors_pass_the_filter(build, real_data):
    [file] = real_data.glob("medec/*.csv")
    assert len(cases(build("medec", file), ["val"])) == 574
    out = build("medec", file, "--resplit")
    notes = {case.id: case for case in cases(out)}
    assert Counter(case.group for case in notes.values()) == {
        **{"no error": 255, "management": 168, "diagnosis": 86},
        **{"pharmacotherapy": 27, "treatment": 25, "causalOrganism": 13},
    }
    counts = json.loads((out / "manifest.json").read_text())["counts"]
    assert counts["labelled errors that the published filter would pass"] >= 0.80 * 319
    assert counts["labelled errors that the lenient filter would pass"] >= 0.93 * 319

    split_of = {case.id: split for split in SPLITS for case in cases(out, [split])}
    openings = defaultdict(list)
    with file.open(encoding="utf-8-sig", newline="") as lines:
        for row in csv.DictReader(lines):
            case = notes[row["Text ID"]]
            assert case.ground_truth.sentence == (int(row["Error Sentence ID"]) if case.error else None)
            openings[" ".join(row["Text"].split())[:150]].append(split_of[case.id])
    twins = [splits for splits in openings.values() if len(splits) > 1]
    assert len(twins) > 200
    assert all(len(set(splits)) == 1 for splits in twins)
    assert min(Counter(split_of.values()).values()) > 50


def test_a_medec_files_name_gives_its_split_and_its_numbering_is_kept(build, tmp_path):
    for number, name in enumerate(["MEDEC-Full-TrainingSet-with-ErrorType", "MEDEC-UW-ValidationSet", "medec_test"]):
        write(tmp_path / "medec" / f"{name}.csv", MEDEC_ROW | {"Text ID": f"uw-{number}"})
    out = build("medec", tmp_path / "medec", "--allow_overlap")
    assert [[case.id for case in cases(out, [split])] for split in SPLITS] == [["uw-0"], ["uw-1"], ["uw-2"]]
    assert cases(out)[0].sentences == ("He has a", "cough. Sodium 140 mEq/L", "He is given aspirin.")
    assert cases(out)[0].clean[2] == "He is given amoxicillin."


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("notes.csv", {}, "or add --resplit"),
        ("test.csv", {"Error Flag": "maybe"}, "Error Flag is 'maybe'"),
        ("test.csv", {"Error Flag": ""}, "Use the file with the ground truth"),
        ("test.csv", {"Error Sentence ID": "-1"}, "must be 0 to 2"),
        ("test.csv", {"Error Sentence ID": "1"}, "is not sentence 1"),
        ("test.csv", {"Sentences": "He coughs."}, "numbered from 0"),
    ],
)
def test_a_bad_medec_row_is_named(build, tmp_path, name, change, message):
    printed = build("medec", write(tmp_path / name, MEDEC_ROW | change), status=2)
    assert (name in printed, message in printed) == (True, True), printed


def test_users_notes_and_pairs(build, tmp_path):
    right, wrong, reworded = (f"{HISTORY} He {end}." for end in ("has pneumonia", "has gout", "suffers pneumonia"))
    rows = [
        {"id": "a", "note": "She is well. She walks."},
        {"id": "b", "text": "Her leg is set in ice.", "label": "INCORRECT"},
        {"id": "c", "correct_note": right, "incorrect_note": wrong, "error_type": "diagnosis"},
        {"id": "d", "original": right, "edited": reworded, "label": "harmless"},
        {"id": "e", "correct_note": "He is hot. Cool him.", "incorrect_note": "She was cold. Bleed her."},
    ]
    found = {case.id: case for case in cases(build("notes", write(tmp_path / "notes.jsonl", *rows)))}
    assert (found["a"].sentences, found["a"].labelled) == (("She is well.", "She walks."), False)
    assert (found["b"].ground_truth, found["b"].clean) == (Label(has_error=True), None)
    assert found["c-edited"].ground_truth == Label(has_error=True, sentence=2, correction="He has pneumonia.")
    assert (found["c-edited"].group, found["c-original"].ground_truth.has_error) == ("diagnosis", False)
    assert found["d-original"].rewording == Edit(sentence=2, text="He suffers pneumonia.")
    together = defaultdict(set)
    for name, case in found.items():
        together[case.patient].add(name[0])
    assert sorted(map(sorted, together.values())) == [["a"], ["b"], ["c", "d"], ["e"]]


def test_a_note_is_one_case_with_whatever_pair_it_recurs_in(build, tmp_path):
    rows = [
        {"note": "She was cold and pale. Bleed her."},
        {"correct_note": "He is hot. Cool him.", "incorrect_note": "She was cold and pale. Bleed her."},
        {"correct_note": "He is hot. Cool him.", "incorrect_note": "Nothing ails the boy. Send for help."},
    ]
    found = cases(build("notes", write(tmp_path / "notes.jsonl", *rows), "--val_share", "0", "--test_share", "0"))
    assert (len(found), len({case.patient for case in found})) == (4, 1)


def test_notes_on_one_template_count_as_twins_until_their_patients_are_named(build, tmp_path):
    file = write(tmp_path / "notes.csv", *({"id": n, "note": f"{HISTORY} He is in bed {n}."} for n in range(20)))
    assert "--column patient=id" in build("notes", file, status=2)
    assert len(cases(build("notes", file, "--column", "patient=id"), ["train"])) == 16


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"body": "He is well."}, "--column NAME=COLUMN_IN_YOUR_FILE"),
        ({"correct_note": "He is well.", "incorrect_note": "He  is well."}, "are the same"),
        ({"note": "He is well.", "label": "2"}, "label is '2'"),
    ],
)
def test_a_bad_row_of_notes_is_named(build, tmp_path, row, message):
    printed = build("notes", write(tmp_path / "notes.csv", row), status=2)
    assert ("notes.csv" in printed, message in printed) == (True, True), printed


def test_the_samples_labels_and_demonstrations_are_true(medrl, tmp_path):
    assert medrl("data", "sample", "--task", "selfplay", "--cases", "200", "--output_dir", tmp_path)[0] == 0
    notes = cases(tmp_path)
    assert all(map(referee.knows, notes))
    assert sum(case.ground_truth.has_error for case in notes) == 100
    assert all(
        known_edits.is_sound(known_edits.read_statements(c.sentences)) != c.ground_truth.has_error for c in notes
    )

    taught = Counter()
    for _, (_, request, reply) in load_dialogues([str(tmp_path / "sft_train.parquet")]):
        lines = request.content.split("\n")
        note = [line.partition(": ")[2] for line in lines[:7]]
        if verdict := read_verdict(Reply(reply.content)):
            says_error = verdict.has_error
        else:
            [edit], says_error = read_edits(Reply(reply.content), note), "error" in lines[-1]
            assert Filter().check(as_text(note), as_text(edit.applied_to(note))).reason is None
            note = edit.applied_to(note)
        assert known_edits.is_sound(known_edits.read_statements(note)) != says_error
        taught["assessor" if verdict else "injector", says_error] += 1
    assert len(taught) == 4
    assert min(taught.values()) > 70
