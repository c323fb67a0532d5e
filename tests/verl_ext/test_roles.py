"""Who may play a role, and which settings and defaults it gets."""

import json

import pytest

from tests.mock_api import said
from verl_ext.planning.compose import compose_config
from verl_ext.registry import find_task
from verl_ext.runs.run_folder import read_lines
from verl_ext.settings.sections import roles

QUIZ = """
from envs.core import Case, Env, Message

class Question(Case):
    text: str

class Quiz(Env[Question]):
    ability, roles, case_type = "quiz", ("pupil", "judge"), Question
    scripted_roles = stand_in_roles = ("judge",)

    def opening(self, case):
        return [Message("user", case.text)]

    async def play(self, case, episode):
        await (pupil := episode.chat("pupil")).ask(case.text)
        pupil.reward(right=1)

    def sample_cases(self):
        return [Question(id=n, patient=n, text=f"{n}?") for n in range(20)]

class Ward(Quiz):
    roles, scripted_roles, stand_in_roles = ("pupil", "patient"), ("patient",), ()
"""


@pytest.fixture
def run(medrl, api, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "quiz.py").write_text(QUIZ)

    def call(command, *arguments, status=0):
        policy = (f"policy.url={api.url}", "policy.model=m", "data.val_max_samples=4", "run_dir=run")
        ended, printed = medrl(command, *arguments, *policy * (command == "eval"))
        assert ended == status, printed
        return printed

    return call


def table(run, tmp_path, text, *source):
    (tmp_path / "in.csv").write_text(text)
    run("data", *source, "--data_path", "in.csv", "--output_dir", "real", "--val_share", "0", "--test_share", "0")
    return [f"data.{key}_files=real/train.parquet" for key in ("train", "val")]


@pytest.mark.parametrize("command", ["eval", "train", "play"])
def test_the_scripted_judge_scores_no_real_rubric(run, api, tmp_path, command):
    files = table(run, tmp_path, "prompt,rubrics\nMy chest hurts.,[5] Advises an ambulance\n", "rubric")
    assert "Set roles.judge.kind to served or api" in run(command, "experiment=rubric", *files, status=2)
    assert not api.bodies and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("text", "source", "settings"),
    [
        ("question,answer\nWhich organ?,liver\n", ["qa"], ["experiment=qa", "env.short_answers=judge"]),
        ("prompt,rubrics\nHelp.,Helps\n", ["rubric"], ["env.tasks={qa:1,rubric:1}"]),
        (
            "complaint,facts,diagnosis\nI cough.,I smoke.,flu\n",
            ["consultation"],
            ["env.tasks={consultation:1,rubric:1}"],
        ),
        ("id,text\n1,Why?\n", ["cases", "env.name=quiz.py:Quiz"], ["env.name=quiz.py:Quiz"]),
    ],
)
def test_no_stand_in_scores_real_cases(run, tmp_path, text, source, settings):
    files = table(run, tmp_path, text, *source)
    assert "is not from the sample" in run("eval", *settings, "roles.judge.kind=scripted", *files, status=2)


@pytest.mark.parametrize(
    ("task", "settings"),
    [
        ("rubric", ["experiment=rubric"]),
        ("qa", ["experiment=qa", "env.short_answers=judge", "roles.judge.kind=scripted"]),
        ("quiz.py:Quiz", ["env.name=quiz.py:Quiz"]),
    ],
)
def test_a_stand_in_scores_a_sample_that_was_written_to_files(run, task, settings):
    run("data", "sample", "--task", task, "--cases", "20", "--output_dir", "sample")
    assert "The judge is a script" in run("eval", *settings, "data.val_files=sample/val.parquet")


@pytest.mark.parametrize("tasks", ["qa:1,rubric:1", "rubric:1,qa:1"])
def test_a_mix_has_the_judge_that_one_of_its_tasks_needs(run, api, tmp_path, tasks):
    run("eval", f"env.tasks={{{tasks}}}")
    assert json.loads((tmp_path / "run/summary.json").read_text())["metrics"]["rubric/score"]["mean"] == 0
    alone, mixed = (roles(compose_config([each])[0])["judge"] for each in ("env=rubric", f"env.tasks={{{tasks}}}"))
    assert mixed == alone


@pytest.mark.parametrize("tasks", ["grounding:1,report:1", "report:1,grounding:1"])
def test_a_shared_role_has_room_for_the_longer_reply(tasks):
    config, _ = compose_config([f"env.tasks={{{tasks}}}", "data.max_response_length=5000"])
    assert (roles(config)["reader"].max_tokens or 5000) == 5000


def test_a_patient_that_was_cut_off_is_not_taken_to_have_finished(run, api, tmp_path):
    doctor = ["<think></think><answer>Question: Any fever?</answer>", "<think></think><answer>Diagnosis: flu</answer>"]
    settings = ("experiment=consultation", "env.max_turns=2", "roles.patient={kind:api,model:p}")
    settings += (
        f"roles.patient.url={api.url}",
        *table(run, tmp_path, "complaint,facts,diagnosis\nI cough.,39 C,flu\n", "consultation"),
    )

    api.answer = lambda body: said("It was 3", "length") if body["model"] == "p" else doctor[len(body["messages"]) > 2]
    run("eval", *settings)
    [episode] = read_lines(tmp_path / "run/interactions.jsonl")
    assert "It was 3... [cut off]" in json.dumps(episode["chats"][0])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["experiment=rubric", "roles.judge.tools=quiz.py:Quiz"], "roles.judge.tools would have no effect"),
        (["experiment=consultation", "roles.patient={kind:scripted,model:big}"], "the patient has kind=scripted"),
        (["experiment=consultation", "roles.patient.params.seed=1"], "set roles.patient.kind to api"),
        (["experiment=selfplay", "roles.assessor.model=big"], "the assessor has kind=policy"),
        (["experiment=qa", "roles.judge.temperature=0.5"], "nobody plays it"),
        (
            ["env.tasks={consultation:1,ward:{name:quiz.py:Ward}}"],
            "the patient as scripted, and another task as served",
        ),
    ],
)
def test_a_role_setting_without_effect_is_refused(run, settings, message):
    assert message in run("eval", *settings, status=2)


def test_files_of_one_name_in_two_folders_are_two_tasks(tmp_path, monkeypatch):
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "quiz.py").write_text(QUIZ.replace('"quiz"', f'"{name}"'))
        monkeypatch.chdir(tmp_path / name)
        assert find_task("quiz.py:Quiz").env_class.ability == name
