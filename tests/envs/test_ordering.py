"""Ordering examinations and tests in a consultation."""

import asyncio
import json

import pytest

from data_builders.consultation.sources import findings_in
from data_builders.loader import load_cases, load_dialogues
from envs.consultation.case import ConsultationCase, Fact, Finding, Reference
from envs.consultation.env import TaskPrompts
from envs.consultation.orders import entries, without_diagnosis
from envs.consultation.orders import tests_named as named
from envs.core import Reply
from envs.core.tags import tagged
from tests.envs.one_turn import env_of
from verl_ext.rollout.runner import EpisodeRunner, Player, ScriptedPlayer, StrategyPlayer

RECORD = findings_in(
    {
        "Vital_Signs": {"Temperature": "39 C", "Blood_Pressure": "120/80"},
        "Abdominal_Examination": {"Inspection and Palpation": "Soft"},
        "Blood_Tests": {"Complete_Blood_Count": {"WBC": "15"}, "Glucose": "5", "AST": "600"},
        "Urine_Analysis": {"Glucose": "None"},
        "Pulmonary_Examination": {"Percussion": "Dull"},
        "Imaging": {"Chest_Radiograph": {"Findings": "Consolidation"}},
    }
)
FACTS = (Fact(text="I smoke."), Fact(text="Temperature: 39 C", from_record=True))
CASE = ConsultationCase(
    id="c",
    patient="c",
    complaint="I cough.",
    facts=FACTS,
    ground_truth=Reference(diagnosis="pneumonia"),
    named=True,
    record=RECORD,
)


@pytest.mark.parametrize(
    ("order", "results"),
    [
        ("vitals", ["39 C", "120/80"]),
        ("blood pressure", ["120/80"]),
        ("CBC", ["15"]),
        ("blood count", ["15"]),
        ("urine glucose", ["None"]),
        ("CSF glucose", []),
        ("white blood cell count", ["15"]),
        ("Fasting blood glucose", ["5"]),
        ("LFTs", ["600"]),
        ("basic metabolic panel", ["5"]),
        ("urinalysis", ["None"]),
        ("lung percussion", ["Dull"]),
        ("cardiac percussion", []),
        ("Chest X-ray, PA and lateral", ["Consolidation"]),
        ("CT abdomen and pelvis with and without contrast", []),
        ("chest X-ray.", ["Consolidation"]),
        ("examination of the abdomen", ["Soft"]),
        ("Inspection and palpation", ["Soft"]),
        *((order, []) for order in ("abdominal ultrasound", "chest CT", "knee X-ray", "blood tests", "imaging", "all")),
        ("vitals cbc glucose chest xray abdomen", []),
    ],
)
def test_an_order_fetches_the_one_test_that_it_names(order, results):
    [(_, entry)] = named(order, RECORD)
    assert [each.result for each in (entry.findings if entry else ())] == results


def test_an_examination_fetches_no_scan_and_a_culture_no_other_specimens():
    record = findings_in({"Abdominal ultrasound": "Stones", "Blood culture": "Positive"})
    assert [entry for _, entry in named("abdominal examination, urine culture", record)] == [None, None]


def consult(moves, *overrides):
    env = env_of("experiment=consultation", *overrides)
    doctor = StrategyPlayer(lambda cue: tagged("", [*moves, "Diagnosis: pneumonia"][cue.turn]))
    [[record]] = asyncio.run(
        EpisodeRunner(env, {"doctor": doctor, "patient": ScriptedPlayer(env)}, 0).play_all([CASE], 1, None)
    )
    return record, [each.content for each in record.episode.chats[0].messages if each.role == "user"][1:]


def test_results_come_from_the_record_at_a_cost_and_the_patient_knows_none():
    record, heard = consult(["Test: CBC, MRI and labs", "Question: What is your temperature?"], "env.tests.enable=true")
    assert heard[0].splitlines() == [
        "[Result] Blood Tests, Complete Blood Count, WBC: 15",
        "[MRI: not available.]",
        "[labs: name one particular examination or test.]",
    ]
    assert heard[1] == "I don't know."
    assert not any("39" in each.content or "CBC" in each.content for each in record.episode.chats[1].messages)
    assert (record.reward, record.episode.metrics["tests_ordered"], record.episode.metrics["tests_found"]) == (
        4.25,
        3,
        1,
    )


def test_a_test_is_called_normal_only_on_request_and_only_if_the_record_has_no_trace_of_it():
    order = "Test: MRI, thoracic CT, hemoglobin, roentgen picture"
    record, [heard] = consult([order], "experiment=agentclinic")
    assert ("normal" in heard, record.episode.fields["turn_budget"]) == (False, 20)
    _, [heard] = consult([order], "experiment=agentclinic", "env.tests.missing=normal")
    assert heard.splitlines() == [
        "[Result] MRI: normal",
        *(f"[{name}: not available.]" for name in ("thoracic CT", "hemoglobin", "roentgen picture")),
    ]


@pytest.mark.parametrize(
    ("diagnosis", "written", "shown"),
    [
        ("Varicella", "Giant cells, consistent with chickenpox.", "Giant cells, consistent with [withheld]."),
        ("Paroxysmal atrial fibrillation", "Atrial fibrillation at 140.", "[withheld] at 140."),
        ("Deep vein thrombosis", "DVT in the left calf", "[withheld] in the left calf"),
        ("Seborrheic keratosis", "Two seborrheic keratoses", "Two [withheld]"),
        ("Coarctation of the aorta", "Coarctation of the aorta, 4 mm wide", "[withheld], 4 mm wide"),
        (
            "C. difficile colitis",
            "Plaques typical of C. difficile. No ulcer.",
            "Plaques typical of [withheld]. No ulcer.",
        ),
        ("肺炎", "右下叶肺炎", "[withheld]"),
        ("Aortic valve stenosis", "Small aortic valve area", "Small aortic valve area"),
        ("Migraine", "No lesion suggestive of a stroke", "No lesion suggestive of a stroke"),
    ],
)
def test_a_result_keeps_its_findings_and_loses_the_diagnosis(diagnosis, written, shown):
    assert without_diagnosis(Finding(headings=("Scan",), result=written), diagnosis, "scan").result == shown


def test_an_evaluation_gives_no_false_normal_and_no_diagnosis(medrl, api, tmp_path):
    results = {"Intravenous_Pyelogram": "Cysts, as in medullary sponge kidney", "Labs": {"Sponge_Kidney_Gene": "Found"}}
    osce = {"Patient_Actor": {"History": "Pain.", "Demographics": "40"}, "Test_Results": results}
    row = {"OSCE_Examination": osce | {"Correct_Diagnosis": "Medullary sponge kidney"}}
    (tmp_path / "in.jsonl").write_text(json.dumps(row))
    options = ("--data_path", tmp_path / "in.jsonl", "--output_dir", tmp_path, "--val_share", "0", "--test_share", "0")
    assert medrl("data", "agentclinic", *options, "--with_tests")[0] == 0
    [(_, turns)] = load_dialogues([f"{tmp_path}/sft_train.parquet"])
    assert "[Result] Intravenous Pyelogram: Cysts, as in [withheld]" in [turn.content for turn in turns]

    def heard(*overrides):
        moves = ["Test: excretory urogram, pyelogram, gene", "Diagnosis: cysts"]
        api.answer = lambda body: tagged("", moves[len(body["messages"]) // 2 - 1])
        settings = (f"data.val_files={tmp_path}/train.parquet", f"run_dir={tmp_path}/run{len(overrides)}", *overrides)
        players = (f"policy.url={api.url}", "policy.model=m", "roles.patient.kind=scripted")
        status, printed = medrl("eval", "experiment=agentclinic", *players, *settings)
        assert status == 0, printed
        return api.bodies[-1]["messages"][-1]["content"]

    assert heard().splitlines() == [
        "[excretory urogram: not available.]",
        "[Result] Intravenous Pyelogram: Cysts, as in [withheld]",
        "[Result] Labs, [withheld] Gene: Found",
    ]
    assert "as in medullary sponge kidney" in heard("env.withhold_diagnosis=false")


def test_a_patient_that_was_cut_off_while_reasoning_fails_the_episode():
    class Thinker(Player):
        kind = "served"

        def speaker(self, context):
            return self

        async def reply(self, messages, tools=()):
            return Reply("<think>My notes say", cut=True)

    players = {"doctor": StrategyPlayer(lambda _: tagged("", "Question: Do you smoke?")), "patient": Thinker()}
    [[record]] = asyncio.run(EpisodeRunner(env_of("experiment=consultation"), players, 0).play_all([CASE], 1, None))
    assert record.status == "failed" and "raise roles.patient.max_tokens" in str(record.error)


def test_by_default_an_order_is_malformed_and_the_patient_knows_all():
    record, heard = consult(["Test: CBC", "Question: What is your temperature?"])
    assert heard == ["[That reply was not in the required form.]", "Temperature: 39 C"]
    assert "Test" not in record.episode.chats[0].messages[0].content and "tests_ordered" not in record.episode.metrics


@pytest.mark.slow
def test_the_audit_passes_unless_tests_are_free(medrl, tmp_path):
    audit = ("audit", "experiment=consultation", "env.tests.enable=true", "data.val_max_samples=32")
    status, printed = medrl(*audit, f"run_dir={tmp_path}/paid")
    assert status == 0, printed
    status, printed = medrl(*audit, "env.tests.cost=0", f"run_dir={tmp_path}/free")
    assert status == 1 and "oracle_with_every_test earns" in printed


def test_a_table_has_its_tests_in_a_column(medrl, tmp_path):
    (tmp_path / "in.csv").write_text(
        "complaint,facts,diagnosis,tests\nI cough.,I smoke.,flu,ECG: normal|Swab: positive: A\n"
    )
    options = ("--data_path", tmp_path / "in.csv", "--output_dir", tmp_path, "--val_share", "0", "--test_share", "0")
    assert medrl("data", "consultation", *options, "--with_tests")[0] == 0
    [(_, turns)] = load_dialogues([f"{tmp_path}/sft_train.parquet"])
    assert "Test: Swab" in turns[-3].content and turns[-2].content.startswith("[Result] Swab: positive: A")


def test_agentclinics_patients_know_their_own_part_and_every_result_can_be_ordered(medrl, real_data, tmp_path):
    file = real_data / "agentclinic/agentclinic_medqa_extended.jsonl"
    assert medrl("data", "agentclinic", "--data_path", file, "--output_dir", tmp_path, "--with_tests")[0] == 0
    actors = [
        json.dumps(json.loads(line)["OSCE_Examination"]["Patient_Actor"], ensure_ascii=False) for line in file.open()
    ]
    for _, case in load_cases([f"{tmp_path}/train.parquet"], env_of("experiment=agentclinic")):
        actor = actors[int(case.id.partition("-")[2]) - 1].replace('\\"', '"')
        assert all(fact.text.partition(": ")[2] in actor for fact in case.without_results().facts)
        fetched = (entry for each in entries(case.record) for _, entry in named(each.name, case.record))
        assert {finding for entry in fetched for finding in entry.findings} == set(case.record)
        for each in entries(case.record):
            told = TaskPrompts().results(case, [(each.name, each)], "unavailable", withhold=True)
            diagnosis = case.ground_truth.diagnosis.casefold()
            assert diagnosis not in told.casefold() or diagnosis in each.name.casefold()
    audit = ("experiment=agentclinic", f"data.train_files={tmp_path}/train.parquet", "data.val_max_samples=32")
    status, printed = medrl("audit", *audit, f"run_dir={tmp_path}/audit")
    assert status == 0, printed
