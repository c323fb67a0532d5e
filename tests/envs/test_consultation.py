import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from envs.consultation.case import ConsultationCase
from envs.consultation.replies import Question, Verdict, parse_move, write_move
from envs.core import Episode, OutOfTokens
from envs.core.chat import ScriptedSpeaker
from envs.core.errors import UserError
from envs.core.play import play
from verl_ext.planning.compose import compose_config
from verl_ext.planning.tasks import make_env

CASE = ConsultationCase(
    id="c1",
    patient="p1",
    complaint="I have a cough.",
    facts=[
        {"text": "I have a high fever."},
        {"text": "No.", "cue": "Do you smoke?"},
        {"text": "It started on Monday."},
        {"text": "I have a cough."},
    ],
    ground_truth={"diagnosis": "pneumonia", "recommendation": "Take antibiotics and rest."},
    named=True,
)
RIGHT = write_move("Sure.", Verdict("Pneumonia", "Take antibiotics."))
RIGHT_REWARD = {"diagnosis": 5.0, "recommendation": 2.5}  # One of the reference's two claims.
BASE = compose_config(["experiment=consultation"])[0]


def ask(text, thought="Hm."):
    return write_move(thought, Question(text))


def environment(**settings):
    config = BASE.copy()
    config.env.merge_with({"max_turns": 10, "rewards": {"unanswered": -1.0}})
    config.env.merge_with(settings)
    return make_env(config)


def consult(*replies, patient=None, case=CASE, training=True, seed=0, **settings):
    env, remaining = environment(**settings), iter(replies)

    def doctor(messages):
        reply = next(remaining, "...")
        if isinstance(reply, Exception):
            raise reply
        return reply

    def speaker_for(role, _):
        if role == "doctor":
            return "policy", ScriptedSpeaker(doctor)
        return "scripted", ScriptedSpeaker((lambda _: patient) if patient is not None else env.script(role, case))

    return asyncio.run(play(env, case, Episode(case.id, speaker_for, seed=seed, training=training)))


def heard(record, chat=0):
    return [message.content for message in record.episode.chats[chat].messages if message.role == "user"]


def paid(record):
    return {name: pytest.approx(value) for name, value in record.reward_parts.items() if value}


def test_a_useful_question_and_a_right_verdict():
    record = consult(ask("Any fever?"), RIGHT)
    assert heard(record) == ["I have a cough.", "I have a high fever."]
    assert paid(record) == {"new_fact": 1.0, **RIGHT_REWARD}
    assert record.stop == "diagnosed"
    assert record.episode.metrics["diagnosis_accuracy"] == 1
    assert record.episode.metrics["turns"] == record.episode.metrics["effective_actions"] == 2


@pytest.mark.parametrize(
    ("replies", "part", "value"),
    [
        (["Let me think."], "malformed", -2),
        ([ask("Fever? Do you smoke?")], "not_one_question", -2),
        ([ask("Tell me about fever.")], "not_one_question", -2),
        ([ask("Do you own a parrot?")], "unanswered", -1),
    ],
)
def test_each_fault_costs_a_turn_and_its_penalty(replies, part, value):
    record = consult(*replies, RIGHT)
    assert paid(record) == {part: value, **RIGHT_REWARD}
    assert record.episode.metrics["turns"] == 2
    assert record.episode.metrics["invalid_actions"] == (part != "unanswered")


def test_a_move_in_the_wrong_format_costs_reward_and_is_made():
    record = consult("Do you have a fever?", "```\nDiagnosis: pneumonia\nRecommendation: Take antibiotics.\n```")
    assert paid(record) == {"malformed": -4, "new_fact": 1.0, **RIGHT_REWARD}
    assert (record.episode.metrics["diagnosis_accuracy"], record.episode.metrics["invalid_actions"]) == (1, 2)


def test_a_verdict_without_its_recommendation_is_malformed_and_still_right():
    record = consult(write_move("", Verdict("pneumonia")))
    assert (paid(record), record.episode.metrics["diagnosis_accuracy"]) == ({"malformed": -2, "diagnosis": 5}, 1)


@pytest.mark.parametrize(
    ("reply", "stop", "accuracy"),
    [("You have pneumonia.", "diagnosed", 1), ("You have asthma.", "diagnosed", 0), ("Hmm, well.", "out_of_turns", 0)],
)
def test_in_the_last_turn_a_statement_of_a_disease_is_the_diagnosis(reply, stop, accuracy):
    record = consult(reply, max_turns=1)
    assert (record.stop, record.episode.metrics["diagnosis_accuracy"]) == (stop, accuracy)


@pytest.mark.parametrize(("diagnosis", "ungraded"), [("asthma", 0), ("not pneumonia", 0), ("Flurble's malady", 1)])
def test_a_name_that_no_terminology_has_earns_nothing_and_is_counted(diagnosis, ungraded):
    record = consult(write_move("", Verdict(diagnosis, "Do not take antibiotics.")))
    assert (paid(record), record.episode.metrics["diagnosis_ungraded"]) == ({}, ungraded)


def test_word_overlap_can_still_be_chosen():
    # Two of the reference's three words: F1 0.8.
    assert paid(consult(RIGHT, rewards={"overlap": "concise_f1"})) == {"diagnosis": 5.0, "recommendation": 4.0}


def test_a_reworded_question_is_a_repeat_and_never_reaches_the_patient():
    record = consult(ask("Do you have a fever?"), ask("Any FEVERS?"), RIGHT)
    assert record.reward_parts["repeated_question"] == -2
    assert heard(record, chat=1) == ["Do you have a fever?"]


def test_only_new_facts_pay_and_no_more_than_the_limit():
    questions = ["Is there a cough?", "Any fever?", "Is the fever high at night?", "Do you smoke?", "Since Monday?"]
    record = consult(*map(ask, questions), RIGHT)
    assert record.episode.metrics["new_facts"] == 3
    assert paid(record) == {"new_fact": 2.0, **RIGHT_REWARD}


def test_by_default_a_question_in_vain_earns_as_much_as_not_asking():
    default = {"unanswered": BASE.env.rewards.unanswered}
    assert consult(ask("Do you own a parrot?"), RIGHT, rewards=default).reward == consult(RIGHT).reward


def test_the_published_reward_pays_for_every_answer():
    record = consult(ask("Is there a cough?"), RIGHT, rewards={"answered": 1.0, "new_fact": 0.0})
    assert paid(record) == {"answered": 1.0, **RIGHT_REWARD}


@pytest.mark.parametrize(
    ("answer", "parts"),
    [
        ("Sorry, I forgot to say: my fever is high.", {"new_fact": 1.0}),
        ("I'm not sure, but it started Monday.", {"new_fact": 1.0}),
        ("Sorry, I do not know.", {"unanswered": -1.0}),
        ("", {"unanswered": -1.0}),
        ("I once saw a llama.", {}),
        ("Is there any fever?", {}),
    ],
)
def test_a_models_answer_is_read_by_what_it_tells(answer, parts):
    assert paid(consult(ask("Is there any fever?"), RIGHT, patient=answer)) == parts | RIGHT_REWARD


def test_a_reply_that_gives_the_diagnosis_away_is_withheld_and_counted():
    record = consult(ask("What is wrong?"), RIGHT, patient="I was told it is pneumonia.")
    assert heard(record)[1] == "I don't know."
    assert record.episode.metrics["withheld_replies"] == 1
    assert paid(record) == RIGHT_REWARD


def test_no_role_hears_anothers_reasoning():
    record = consult(ask("Any fever?", thought="doctor-secret"), RIGHT, patient="<think>patient-secret</think>Yes.")
    assert (heard(record)[1], heard(record, chat=1)) == ("Yes.", ["Any fever?"])


def test_the_patient_keeps_its_history_and_is_never_told_the_diagnosis():
    patient = consult(ask("Any fever?"), ask("Do you smoke?"), RIGHT).episode.chats[1]
    assert [message.role for message in patient.messages] == ["system", "user", "assistant", "user", "assistant"]
    assert "high fever" in patient.messages[0].content
    assert "pneumonia" not in patient.messages[0].content


def test_no_diagnosis_within_the_budget():
    record = consult(ask("Any fever?"), ask("Do you smoke?"), RIGHT, max_turns=2)
    assert (record.stop, paid(record)) == ("out_of_turns", {"new_fact": 2.0, "out_of_turns": -5.0})
    assert heard(record)[-1].endswith("[Give your diagnosis now.]")
    assert record.episode.metrics["diagnosis_accuracy"] == 0


def test_outside_training_a_late_verdict_is_measured_but_not_paid():
    record = consult(ask("Any fever?"), RIGHT, max_turns=1, training=False)
    assert paid(record) == {"new_fact": 1.0, "out_of_turns": -5.0}
    assert record.episode.metrics["diagnosis_accuracy"] == 1


def test_a_doctor_that_fills_its_context_does_not_escape_the_penalty():
    record = consult(ask("Any fever?"), OutOfTokens("doctor", "the limit"))
    assert (record.status, record.stop, record.reward) == ("scored", "out_of_tokens", -4)


def test_the_drawn_budget_spans_2_to_10_and_is_10_outside_training():
    def budget(seed, training):
        return consult(RIGHT, max_turns=-1, seed=seed, training=training).episode.fields["turn_budget"]

    assert {budget(seed, True) for seed in range(40)} == set(range(2, 11))
    assert budget(3, True) == budget(3, True)
    assert {budget(seed, False) for seed in range(5)} == {10}


def test_a_sentence_reference_has_an_accuracy_and_no_recommendation_is_needed():
    fields = CASE.model_dump() | {"named": False, "ground_truth": {"diagnosis": "You likely have pneumonia."}}
    record = consult(write_move("", Verdict("pneumonia")), case=ConsultationCase(**fields))
    assert paid(record) == {"diagnosis": 5.0}
    assert record.episode.metrics["diagnosis_accuracy"] == 1 and "recommendation_f1" not in record.episode.metrics


def test_a_patients_text_is_no_template():
    assert heard(consult(ask("Any fever?"), RIGHT, patient="{{ 7 * 7 }} {% if %}"))[1] == "{{ 7 * 7 }} {% if %}"


def test_a_users_template_replaces_ours_and_is_checked_when_loaded(tmp_path):
    (tmp_path / "doctor.jinja").write_text("Du hast {{ budget }} Runden.")
    assert environment(prompts=str(tmp_path)).opening(CASE)[0].content == "Du hast 10 Runden."
    (tmp_path / "doctor.jinja").write_text("{{ diagnosis }}")
    with pytest.raises(UserError, match=r"doctor\.jinja uses diagnosis"):
        environment(prompts=str(tmp_path))


@pytest.mark.parametrize(
    ("reply", "move"),
    [
        (" <think>a</think>\n<answer>\nquestion:  Why? </answer>\n", Question("Why?")),
        ("<think></think><answer>Diagnosis: flu\nRecommendation: rest</answer>", Verdict("flu", "rest")),
        ("<answer>Question: Why?</answer>", None),
        ("<think>a</think>so<answer>Question: Why?</answer>", None),
        ("<think>a</think><answer>Question: Why?</answer> and more", None),
        ("<think>a</think><answer>Question: Why? Diagnosis: flu</answer>", None),
        ("<think>a</think><answer>Diagnosis: flu Diagnosis: cold</answer>", None),
        ("<think>a</think><answer>Diagnosis:</answer>", None),
        ("<think>a</think><answer>Question: Why?</answer><answer>Diagnosis: flu</answer>", None),
    ],
)
def test_parsing_moves(reply, move):
    assert parse_move(reply) == move


@given(st.text(alphabet="ab ?\n.", min_size=1).filter(str.strip))
def test_a_written_move_reads_back(text):
    assert parse_move(write_move(text, Verdict(text, text))) == Verdict(text.strip(), text.strip())
