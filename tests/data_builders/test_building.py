"""What `medrl data` does for every source."""

import functools
import json
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from data_builders import locating, spool, writer
from data_builders.selfplay import twins
from tests import images, tiny

NOTE = "Patient {0} has had a cough since day {0} of week {1}. The dose is {2} mg for ward {1} and bed {3}."


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def consultations(count, **more):
    rows = [
        {
            "complaint": "I cough.",
            "facts": f"Since {n} days.",
            "diagnosis": "flu",
            "patient": n,
            "category": "ab"[n < 3],
        }
        | more
        for n in range(count)
    ]
    Path("cases.json").write_text(json.dumps(rows))
    return ("data", "consultation", "--data_path", "cases.json", "--output_dir", "d")


def test_it_prints_counts_by_class_token_lengths_and_a_case(medrl, tiny_model):
    status, printed = medrl(*consultations(10), "--tokenizer", tiny_model)
    assert (status, "Warning" in printed, "user: I cough." in printed) == (0, False, True), printed
    table = {
        line.split()[0]: list(map(int, line.split()[1:])) for line in printed.splitlines() if line[:2] in ("a ", "b ")
    }
    assert (sum(table["a"]), sum(table["b"]), table["a"][0] + table["b"][0]) == (7, 3, 8)
    tokens = sum(len(tiny.tokenizer().encode(message["content"])) for message in images.rows(Path("d"))[0]["prompt"])
    assert (
        next(line for line in printed.splitlines() if line.startswith("first prompt")).split()[2:] == [str(tokens)] * 3
    )


def test_a_table_whose_training_cases_all_repeat_held_out_ones_is_refused(medrl):
    status, printed = medrl(*consultations(10, facts="The same."))
    assert (status, "Every training case repeats a held-out one" in printed) == (2, True), printed
    assert not list(Path().glob("d/*.parquet"))
    printed = medrl(*consultations(10, facts="The same."), "--allow_overlap")[1]
    assert "Warning: 8 train case(s) repeat a val or test case" in printed
    assert len(images.rows(Path("d"), "train")) == 8


def test_it_warns_of_a_patient_in_two_splits(medrl):
    rows = [
        f"{images.put(Path(f'{n}.png'))},{('a', 'b', 'A.', 'B')[n]},{n // 2},{'both' if n in (0, 2) else n}"
        for n in range(4)
    ]
    Path("t.csv").write_text("\n".join(["Our scans", "image,label,fold,patient", *rows]))
    options = ("--train_splits", 0, "--val_splits", 1, "--num_comparative_samples", 0, "--allow_shared_patients")
    printed = medrl("data", "comparative", "--data_path", "t.csv", "--output_dir", "d", *options)[1]
    assert "Warning: 1 train case(s) repeat a val or test case. 0.png has the patient of 2.png" in printed
    groups = images.manifest(Path("d"))["groups"]
    assert groups["a"] == groups["b"] == {"train": 1, "val": 1}
    assert set(groups) == {"a", "b", "find a", "find b"}


def test_a_build_in_batches_is_that_in_one(medrl, monkeypatch):
    rows = [{"note": NOTE.format(n, n + 100, n + 200, n + 300), "patient": n} for n in range(20)]
    # Only here do `rewording` and `sentence` have a type.
    rows += [{"original": "He is well. Go.", "edited": "He is fine. Go.", "label": "harmless", "patient": 20}]
    rows += [{"original": "He is well. Stay.", "edited": "He is ill. Stay.", "patient": 21}]
    Path("n.json").write_text(json.dumps(rows))
    build = ("data", "notes", "--data_path", "n.json", "--val_share", 0, "--test_share", 0, "--output_dir")
    assert medrl(*build, "whole")[0] == 0
    monkeypatch.setattr(spool, "_BATCH", 3)
    monkeypatch.setattr(writer, "_ROWS_AT_ONCE", 4)
    assert medrl(*build, "batched")[0] == 0
    for name in ("train.parquet", "sft_train.parquet"):
        assert pq.read_table(f"batched/{name}").equals(pq.read_table(f"whole/{name}"))
    assert sorted(path.name for path in Path("batched").iterdir()) == [
        "manifest.json",
        "pseudonyms.key",
        "sft_train.parquet",
        "train.parquet",
    ]


def test_among_a_million_notes_twins_would_still_be_found(real_data, monkeypatch):
    from data_builders.reader import Reader
    from data_builders.selfplay.sources import build_medec
    from data_builders.splits import Shares

    cases = [
        example.case for example in build_medec(real_data / "medec", Reader(), Shares(), None, resplit=True).examples
    ]
    all_runs = len(set(twins.case_names(cases)))
    monkeypatch.setattr(twins, "_RUNS_IN_ALL", 0)
    assert all_runs <= len(set(twins.case_names(cases))) < 1.02 * all_runs < 0.7 * len(cases)


def test_a_build_that_fails_while_writing_leaves_the_last_one_whole(medrl):
    medrl(*consultations(10))
    before = {path: path.read_bytes() for path in Path("d").iterdir()}
    status, printed = medrl(*consultations(12, recommendation="\ud800"))
    assert (status, {path: path.read_bytes() for path in Path("d").iterdir()}) == (2, before), printed


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path / "mirror")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv(locating.MIRROR_VARIABLE, f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield tmp_path / "mirror"
        server.shutdown()


def made_up(source, number):
    if source == "medec":
        return f"Text ID,Sentences,Error Flag,Error Sentence ID,Corrected Sentence\nn{number},0 Note {number}.,0,-1,\n"
    actor = {"History": "A cough."}
    return "\n".join(
        json.dumps(
            {
                "id": n,
                "context": [f"A cough for {n} days."],
                "facts": ["1. Fever."],
                "answer": "flu",
                "OSCE_Examination": {"Patient_Actor": actor | {"Demographics": f"4{n}"}, "Correct_Diagnosis": "flu"},
            }
        )
        for n in range(5)
    )


@pytest.mark.parametrize(
    ("source", "licence"), [("medec", "CC BY 4.0"), ("agentclinic", "MIT"), ("mediq", "CC BY 4.0")]
)
def test_download_takes_the_pinned_commit_and_shows_the_licence(medrl, mirror, source, licence):
    origin = locating.ORIGINS[source]
    status, printed = medrl("data", source, "--download", "--output_dir", "d")
    assert (status, "404" in printed, "--data_path" in printed, list(Path().glob("d/*/*"))) == (2, True, True, [])
    for number, name in enumerate(origin.files):
        (file := mirror / origin.repository / origin.commit / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(made_up(source, number))
    status, printed = medrl("data", source, "--download", "--output_dir", "d")
    assert (status, f"Licence: {licence}" in printed) == (0, True), printed
    assert {"train.parquet", "val.parquet", "test.parquet"} <= images.manifest(Path("d"))["rows"].keys()


def test_a_download_that_is_cut_short_is_not_kept(medrl, mirror, monkeypatch):
    origin = locating.ORIGINS["mediq"]
    (file := mirror / origin.repository / origin.commit / origin.files[0]).parent.mkdir(parents=True)
    file.write_text(made_up("mediq", 0))
    monkeypatch.setattr(SimpleHTTPRequestHandler, "copyfile", lambda _, source, out: out.write(source.readline()))
    status, printed = medrl("data", "mediq", "--download", "--output_dir", "d")
    assert (status, "ended early" in printed, list(Path().glob("d/*/*"))) == (2, True, [])
