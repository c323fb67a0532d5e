"""Every form of reasoning is hidden from other roles, and leaves a right answer right in every task."""

import pytest

from envs.comparative import replies as comparative
from envs.consultation.replies import Question, Verdict, parse_move
from envs.core import Reply
from envs.core.tags import without_reasoning
from envs.grounding.replies import read_boxes
from envs.report import replies as report
from envs.selfplay.replies import read_verdict

OWN_FORMS = [
    ("<unused94>thought\n", "<unused95>"),
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
]
any_form = pytest.mark.parametrize(
    ("opens", "closes"), [*OWN_FORMS, ("<think>", "</think>"), ("<thinking>", "</thinking>")]
)


@any_form
def test_no_reasoning_reaches_another_role_even_if_it_is_cut_short(opens, closes):
    assert Reply(f"{opens}It is gout.{closes}\nMy toe hurts.").text == "My toe hurts."
    assert Reply(f"{opens}It is gou", cut=True).text == ""


@any_form
def test_every_task_reads_the_answer_after_it(opens, closes):
    thought = f"{opens}Perhaps [1, 1, 2, 2], or B.{closes}"
    assert parse_move(f"{thought}<answer>Diagnosis: Gout</answer>") == Verdict("Gout")
    assert read_verdict(Reply(f"{thought}<answer>CORRECT</answer>")).has_error is False
    assert read_boxes(f"{thought}[3, 3, 4, 4]") == [(3, 3, 4, 4)]
    parsed = comparative.parse(Reply(f"{thought}<answer>A</answer>"), "AB")
    assert (parsed.choice, "Perhaps" in parsed.thinking) == ("A", True)


@pytest.mark.parametrize(("opens", "closes"), OWN_FORMS)
def test_a_models_own_reasoning_may_hold_a_draft_and_come_before_the_one_that_is_asked_for(opens, closes):
    thought = f"{opens}<answer>Diagnosis: Flu</answer> <findings>x</findings>{closes}"
    assert parse_move(f"{thought}<think>Hm.</think><answer>Diagnosis: Gout</answer>") == Verdict("Gout")
    assert report.parse(without_reasoning(thought + report.write("Clear.", "So.", "Normal."))).well_formed


def test_thinking_within_a_reply_is_the_tasks_own():
    assert Reply(text := report.write("Clear.", "So.", "Normal.")).text == text


@pytest.mark.parametrize(
    ("answer", "move"),
    [
        ("**Diagnosis:** Gout", Verdict("Gout")),
        ("**Diagnosis**: *Gout*\n- __Recommendation:__ `Rest`", Verdict("Gout", "Rest")),
        ("### Question: **Any fever?**", Question("Any fever?")),
        ("Diagnosis: HLA-B*57 carrier", Verdict("HLA-B*57 carrier")),
        ("**Diagnosis:** **", None),
    ],
)
def test_markdown_leaves_an_answer_what_it_is(answer, move):
    assert parse_move(f"<think></think><answer>{answer}</answer>") == move
