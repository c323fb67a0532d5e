"""Reading and scoring answers to questions."""

import asyncio
import json
import random
from collections import Counter
from datetime import date

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score

from envs.core import Reply
from envs.qa import replies
from envs.qa.case import ImageQuestion, Question, shuffled
from envs.qa.replies import is_right
from envs.qa.strategies import Baselines
from rewards import answers
from rewards.detection import macro_f1
from tests.envs.one_turn import Blank, env_of
from verl_ext.rollout.runner import EpisodeRunner, StrategyPlayer


def question(kind, truth, name="q", **fields):
    return Question(**{"question": "Which?"} | fields, id=name, patient=name, kind=kind, ground_truth=truth)


# Not st.floats, which refuses to run once another test's engine has made this process flush denormals.
NUMBERS = st.builds(lambda digits, places: digits / 10**places, st.integers(-(10**12), 10**12), st.integers(0, 20))
CHOICE = question(
    "choice", "B", options=("Asthma", "Hepatitis A", "C. difficile", "E. coli", "ER-", "ER+", "1", "2", "3")
)


def read(text, case=CHOICE):
    return replies.read_answer(Reply(text), case)


@pytest.mark.parametrize(
    "text",
    [
        *("B", "b", "(B)", "**B**", "B.", "Option B", "<answer>B</answer>", "So <answer> (B) </answer> it is."),
        *(r"$\boxed{B}$", r"\boxed{\text{B}}", r"<answer>\boxed{B}</answer>", "B. Hepatitis A", "(B) hepatitis A."),
        *("hepatitis a", "The answer is (B).", "**Answer:** B", "Answer:\nB. Hepatitis A", "B) It is a virus."),
        "A patient like this has a virus. I think the answer is B because of that.",
        "At first the answer is A. Final answer: B",
        "The answer is not obvious. The correct answer is B",
        "<think>The answer is A</think>B",
        *("It may be a virus of the liver.\n\n**B**", "### Final Answer\nB", "The best fit is **B. Hepatitis A**."),
        *(
            "The answer is $B$.",
            'The answer is "B".',
            "The answer is B as it fits",
            "The answer is B. It is not flu C.",
        ),
        *("<answer>B Hepatitis A</answer>", "b. hepatitis a", "<answer>B</answer> <answer>B</answer>"),
        *(r"\boxed{\textbf{\text{B}}}", "It goes between <answer> and </answer>.\n<answer>B</answer>"),
        "**B. Hepatitis A**\n\nExplanation:\nA. Asthma is wrong.",
        "B. Hepatitis A\n\nAsthma (A) does not fit.",
    ],
)
def test_a_choice_is_read_in_each_usual_form(text):
    assert read(text) == "B"


@pytest.mark.parametrize(
    "text",
    [
        *("", "A B C D", "A, B, C, D", "ABCD", "B or C", "(B) or (C)", "B, C", "B/C", "B. Asthma", "Z", "B\nC"),
        *("A virus is likely.", "I think it is a virus.", "The answer is a virus", "A. Asthma\nB. Hepatitis A"),
        *(
            "<answer>A</answer><answer>B</answer>",
            r"\boxed{A} \boxed{B}",
            "<think>B",
            "Asthma, Hepatitis A",
        ),
        *("The answer is A. The answer is B.", "A. Asthma\n\nB. Hepatitis A", "A\n\nB"),
    ],
)
def test_no_choice_or_several_are_unreadable(text):
    assert read(text) is None


def test_an_options_wording_is_not_taken_for_a_letter_and_keeps_its_sign():
    assert [read(text) for text in ("E. coli", "C. difficile", "er-", "ER+", "2")] == list("DCEFH")


@pytest.mark.parametrize(
    ("reader", "text", "value"),
    [
        *((answers.read_yes_no, *each) for each in [("Yes.", "yes"), ("no", "no"), ("Yes, there is no fluid.", "yes")]),
        *(
            (answers.read_yes_no, text, None)
            for text in ("yes no", "yes, no", "Yes/No", "yes or no", "normal", "no idea")
        ),
        *((answers.read_number, *each) for each in [("25.2 mL/min/1.73 m2", 25.2), ("-1", -1), ("1,234.5", 1234.5)]),
        *((answers.read_number, *each) for each in [("CURB-65 is 2.", 2), ("14.5 kg/m^2", 14.5), ("Three.", 3)]),
        *((answers.read_number, f"{sign}0.8 L", -0.8) for sign in "\N{MINUS SIGN}\N{EN DASH}"),
        *((answers.read_yes_no, text, "no") for text in ("No fracture", "No there is not", "False")),
        *((answers.read_number, text, None) for text in ("1 2 3", "20-30", "3/4", "1,5", "<5", "2+2", "1e999", "nan")),
        *((answers.read_date, text, date(2014, 9, 3)) for text in ("9/3/2014", "2014-09-03", "September 3rd, 2014")),
        *((answers.read_date, text, None) for text in ("23/09/2014", "9/3/2014 or 9/4/2014", "soon")),
        *(
            (answers.read_weeks, text, (34, 3))
            for text in ("('34 weeks', '3 days')", "34 weeks and 3 days", "34w3d", "34+3")
        ),
        *((answers.read_weeks, text, None) for text in ("34 weeks or 35 weeks", "34 weeks 3 or 4 days", "34")),
        *(
            (answers.normalize, *each)
            for each in [("The Chest X-ray.", "chestxray"), ("One", "1"), ("5.6 cm", "5.6cm")]
        ),
    ],
)
def test_a_text_has_one_answer_or_none(reader, text, value):
    assert reader(text) == value


@given(NUMBERS, st.dates(date(1000, 1, 1)), st.integers(0, 45), st.integers(0, 6), st.sampled_from("ABI"))
def test_what_is_written_is_read_back(number, day, weeks, days, letter):
    assert read(replies.write(repr(number), "1 or 2"), question("number", "0")).value == number
    assert read(replies.write(f"{day:%m/%d/%Y}"), question("date", "01/01/2000")) == day
    assert read(replies.write(f"{weeks} weeks, {days} days"), question("weeks", "1 week")) == (weeks, days)
    assert read(replies.write(letter, "<answer>C</answer>")) == letter


@given(st.lists(st.integers(0, 8), min_size=2, unique=True), st.sampled_from([" ", ", ", " or ", "\n", "; "]))
def test_no_list_of_answers_is_an_answer(places, separator):
    assert read(separator.join(CHOICE.letters[place] for place in places)) is None
    assert read(separator.join(map(str, places)), question("number", "0")) is None


def test_latex_is_not_in_the_way():
    assert read(r"\boxed{34 \text{ weeks and } 3 \text{ days}}", question("weeks", "1 week")) == (34, 3)


@pytest.mark.parametrize("option", ["All above", "1 and 2", "A and B but not C", "以上都不是"])
def test_an_option_that_refers_to_others_stays(option):
    case = question("choice", "A", options=("w", "x", option))
    assert {shuffled(case, random.Random(seed)).options[2] for seed in range(20)} == {option}


def test_limits_are_inclusive_and_other_answers_must_be_equal():
    within, whole = question("number", "100", lower=95, upper=105), question("number", "4")
    assert [is_right(read(each, within), within) for each in ("94.99", "95", "105", "105.01")] == [0, 1, 1, 0]
    assert [is_right(read(each, whole), whole) for each in ("4 points", "4.0", "4.4")] == [True, True, False]
    short = question("text", "Right lung", also_accepted=("RUL",))
    said = ("the right lung.", "rul", "lung", "left lung, right lung", "right lung right lung")
    assert [is_right(read(each, short), short) for each in said] == [True, True, False, False, False]


@pytest.mark.parametrize(
    ("options", "moving"),
    [("w|x|y|z", 4), ("w|x|y|None of the above", 3), ("w|x|Both|z", 2), ("w|x|Both A and B|z", 0), ("w|x|a, b|z", 0)],
)
def test_shuffling_keeps_what_each_option_means(options, moving):
    case = question("choice", "A", options=options.split("|"))
    drawn = [shuffled(case, random.Random(seed)) for seed in range(200)]
    assert all(each.options[each.letters.index(each.ground_truth)] == "w" for each in drawn)
    assert {each.options[moving:] for each in drawn} == {case.options[moving:]}
    assert len({each.ground_truth for each in drawn}) == max(1, moving)


def played(env, cases, reply, step=None, judge=None, rollouts=1):
    players = {"solver": StrategyPlayer(reply), "judge": StrategyPlayer(judge, "scripted")}
    return [
        each for group in asyncio.run(EpisodeRunner(env, players, 0).play_all(cases, rollouts, step)) for each in group
    ]


def test_the_commonest_letter_earns_chance_in_training_and_a_group_shares_its_order():
    env, cases = env_of("experiment=qa"), [question("choice", "A", str(n), options=tuple("wxyz")) for n in range(400)]
    assert Counter(each.reward for each in played(env, cases, lambda _: "A")) == {1: 400}
    trained = played(env, cases, lambda _: "A", step=1, rollouts=2)
    assert sum(each.reward for each in trained) / 800 == pytest.approx(0.25, abs=0.06)
    assert [each.reward for each in trained[::2]] == [each.reward for each in trained[1::2]]


def test_a_custom_reward_gets_the_letter_after_shuffling(tmp_path):
    (tmp_path / "r.py").write_text("def score(solution_str, ground_truth): return solution_str == ground_truth")
    env = env_of("experiment=qa", f"env.custom_rewards.same.function={tmp_path}/r.py:score")
    cases = [question("choice", "A", str(n), options=tuple("wxyz")) for n in range(20)]
    assert {each.reward for each in played(env, cases, lambda _: "A", step=1)} == {0, 2}


def test_the_judge_is_asked_only_about_a_short_answer_that_does_not_match():
    env, asked = env_of("experiment=qa", "env.short_answers=judge"), []
    cases = [question("text", "kidney", "a"), question("text", "renal", "b"), question("yes_no", "no", "c")]

    def judge(cue):
        asked.append(json.loads(cue.messages[1].content))
        return '{"same_answer": true}'

    assert [each.reward for each in played(env, cases, lambda _: "Renal", judge=judge)] == [1, 1, 0]
    assert asked == [{"question": "Which?", "reference": "kidney", "answer": "Renal"}]
    [failed] = played(env, cases[:1], lambda _: "Renal", judge=lambda _: "Perhaps.")
    assert (failed.status, failed.reward) == ("failed", None)


def test_the_prompt_does_not_tell_that_a_question_is_closed_and_images_can_be_hidden():
    env, case = env_of("experiment=qa"), ImageQuestion(**dict(question("yes_no", "no")), images=[Blank()])
    assert env.opening(case)[0].content == env.opening(question("text", "left"))[0].content
    assert env.opening(case)[0].images and not env_of("experiment=qa", "env.hide_images=true").opening(case)[0].images


def test_the_question_only_baseline_follows_similar_questions_and_never_its_own():
    asked = {"Which plane is this?": "axial", "What plane is shown?": "Axial.", "Which organ is this?": "liver"}
    train = [question("text", answer, text, question=text) for text, answer in asked.items()]
    baselines = Baselines(train)
    assert baselines.by_question(question("text", "?x", question="Which organ is large?")) == "liver"
    assert answers.normalize(baselines.by_question(train[2])) == "axial"


def test_macro_f1_is_scikit_learns():
    rng = random.Random(0)
    pairs = [(rng.choice("ynm"), rng.choice(["y", "n", None])) for _ in range(100)]
    expected = f1_score(*zip(*((a, b or "-") for a, b in pairs), strict=True), labels=list("ynm"), average="macro")
    assert macro_f1(pairs) == pytest.approx(expected)


@pytest.mark.parametrize(
    "settings", [["experiment=qa"], ["experiment=vqa", "env.short_answers=judge", "roles.judge.kind=scripted"]]
)
def test_the_audit_passes_on_the_samples(medrl, tmp_path, settings):
    status, printed = medrl("audit", *settings, f"run_dir={tmp_path}")
    assert status == 0, printed
    assert json.loads((tmp_path / "summary.json").read_text())["baselines"]["oracle"]["accuracy"] == 1


def test_the_audit_fails_if_a_list_of_answers_is_paid(medrl, tmp_path):
    status, printed = medrl("audit", "experiment=qa", "env.rewards.unreadable=0.5", f"run_dir={tmp_path}")
    assert status == 1 and "all_letters earns" in printed
