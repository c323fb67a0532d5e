import asyncio

import pytest

from envs.core import Episode, Reply
from envs.core.chat import ScriptedSpeaker
from envs.core.play import play
from envs.symptoms.case import Symptom, SymptomCase
from envs.symptoms.replies import Diagnosis, Question, read_move
from envs.symptoms.strategies import LogisticRegression, NaiveBayes
from tests.envs.one_turn import env_of


def symptoms(**answers):
    return tuple(Symptom(name=name.replace("_", " "), answer=answer) for name, answer in answers.items())


def case_of(disease, explicit, implicit):
    lists = {"all_diseases": "Asthma; Flu", "all_symptoms": "Cough; Fever; Rash; Sore throat; Wheezing"}
    return SymptomCase(id="c", patient="p", explicit=explicit, implicit=implicit, ground_truth=disease, **lists)


CASE = case_of("Flu", symptoms(Cough="yes"), symptoms(Fever="yes", Wheezing="no", Sore_throat="yes"))


def visit(*replies, **settings):
    env, left = env_of("experiment=symptoms", *(f"env.{key}={value}" for key, value in settings.items())), iter(replies)
    episode = Episode("c", lambda *_: ("policy", ScriptedSpeaker(lambda _: next(left))), seed=0, training=True)
    record = asyncio.run(play(env, CASE, episode))
    assert record.status == "scored", record.error
    return record, [message.content for message in record.episode.chats[0].messages if message.role == "user"]


def test_the_patient_says_yes_no_or_that_they_do_not_know():
    record, heard = visit("Do you have a fever?", "Question: wheezing?", "Rash?", "Diagnosis: flu.")
    assert heard == ["I have: Cough.", "Yes.", "No.", "I don't know."]
    expected = {"accuracy": 1, "turns": 3, "invalid_replies": 0, "symptom_recall": pytest.approx(2 / 3)}
    assert (record.reward, record.episode.metrics) == (1, expected)


@pytest.mark.parametrize("question", ["Fever or sore throat?", "Fever, wheezing, rash?", "Fever? Wheezing?", "Any?"])
def test_a_question_about_several_symptoms_draws_out_nothing(question):
    record, heard = visit(question, "Diagnosis: Asthma", **{"rewards.found_symptom": 1})
    assert (heard[1], record.reward, record.episode.metrics["symptom_recall"]) == ("I don't know.", 0, 0)


def test_a_repeated_or_malformed_question_costs_a_turn():
    record, heard = visit("Fever?", "fever?", "Cough?", "Hello.", "Diagnosis: Flu")
    assert heard[2:] == ["[You know that already.]"] * 2 + ["[Ask about one symptom, or give a diagnosis.]"]
    assert (record.reward, record.episode.metrics["turns"]) == (pytest.approx(0.7), 4)


def test_no_question_is_answered_past_the_limit():
    record, heard = visit("Rash?", "Fever?", max_questions=1)
    assert heard[1:] == ["I don't know.\n[Diagnose now.]"]
    assert (record.stop, record.reward, record.episode.metrics["symptom_recall"]) == ("out_of_turns", -0.1, 0)


@pytest.mark.parametrize("text", ["Flu or Asthma", "not flu", "Flu\nDiagnosis: Asthma", "Asthma; Flu", ""])
def test_a_hedge_or_a_denial_is_no_diagnosis(text):
    record, _ = visit(f"Diagnosis: {text}", max_questions=0)
    assert (record.reward, record.episode.fields["final_answer"]) == (-0.1, {"answer": None, "correct": False})


def test_reasoning_is_no_part_of_the_move():
    record, heard = visit("<think>Diagnosis: Asthma?</think>Fever?", "<think>Rash?</think>**Diagnosis:** Flu")
    assert (heard[1], record.reward) == ("Yes.", 1)


def test_chinese_punctuation_is_read():
    assert read_move(Reply("发烧\uff1f")) == Question("发烧")
    assert read_move(Reply("Diagnosis\uff1a肺炎")) == Diagnosis("肺炎")


def test_the_classifiers_use_the_symptom_that_tells_diseases_apart():
    train = [
        case_of(disease, symptoms(Cough="yes"), symptoms(Fever=fever, Rash="no"))
        for disease, fever in [("Flu", "yes")] * 4 + [("Asthma", "no")] * 6
    ]
    bayes, regression = (
        NaiveBayes(train),
        LogisticRegression([c.record for c in train], [c.ground_truth for c in train]),
    )
    cough, fever = symptoms(Cough="yes"), symptoms(Fever="yes")
    assert bayes.best_question(cough, []) == "Fever"
    assert (bayes.predict(cough, []), bayes.predict(cough, fever)) == ("Asthma", "Flu")
    assert (regression.predict(cough), regression.predict(cough + fever)) == ("Asthma", "Flu")


def test_the_sample_passes_the_audit(medrl, tmp_path):
    status, printed = medrl("audit", "experiment=symptoms", f"run_dir={tmp_path}")
    assert (status, "stuffed_question" in printed) == (0, True), printed
