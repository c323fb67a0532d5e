import pytest
from sklearn.metrics import balanced_accuracy_score

from envs.comparative.case import ComparativeCase
from envs.comparative.replies import parse, write
from envs.core import Reply
from tests.envs.one_turn import Blank, answered, env_of

CLASSES = ("benign", "malignant")
DEFAULT, PUBLISHED = env_of("experiment=comparative"), env_of("experiment=comparative_r1")
THOUGHT = (
    "I think that image B is malignant rather than benign, because its margin is not as smooth as that of the other."
)


def case(truth):
    target, count = (None, 1) if truth in CLASSES else ("malignant", 2)
    return ComparativeCase(
        id="a", patient="a", images=(Blank(),) * count, ground_truth=truth, classes=CLASSES, target=target
    )


@pytest.mark.parametrize(
    ("reply", "options", "choice"),
    [
        (write(" **Benign**. "), CLASSES, "benign"),
        (write("Image b"), "AB", "B"),
        ("<think>A?</think>\n<answer>(B)</answer>", "AB", "B"),
        (write("the image is benign"), "AB", None),
        (write("not malignant"), CLASSES, None),
        (write("A or B"), "AB", None),
        (write("A") + "<answer>B</answer>", "AB", None),
        ("<thinking><answer>A</answer></thinking>", "AB", None),
        (write("C"), "AB", None),
        ("A", "AB", "A"),
        (write("ER"), ("ER+", "ER-"), None),
        (write("her2-"), ("HER2", "HER2-", "HER2+"), "HER2-"),
    ],
)
def test_an_answer_is_exactly_one_option(reply, options, choice):
    assert parse(Reply(reply), options).choice == choice


@pytest.mark.parametrize(
    ("env", "reply", "parts"),
    [
        (DEFAULT, write("B", THOUGHT), (2, 0.5, 0.2 + 0.2 + 0.1)),
        (DEFAULT, write("A", THOUGHT), (-1.5, 0.2, 0)),
        (DEFAULT, write("?", THOUGHT), (-1.5, 0.2, 0)),
        (DEFAULT, write("B", "margin smooth benign malignant because"), (2, 0.2, 0)),
        (DEFAULT, "<answer>B</answer>", (2, 0.1, 0)),
        (PUBLISHED, write("A", THOUGHT), (-1.5, 0.5, 0.5)),
        (PUBLISHED, write("?", f"{THOUGHT} shape border texture size"), (-0.5, 0.5, 0.8)),
        (PUBLISHED, write("B", "margins around margin margin"), (2, 0.2, 0.1)),
    ],
)
def test_the_three_parts(env, reply, parts):
    found = answered(env, case("B"), reply).reward_parts
    assert (found["correctness"], found["structure"], found["reasoning"]) == pytest.approx(parts)


def test_balanced_accuracy_is_of_single_images_and_position_bias_of_comparisons():
    singles = [("benign", "benign")] * 3 + [("benign", "?"), ("malignant", "benign"), ("malignant", "malignant")]
    comparisons = [("A", "A"), ("A", "A"), ("B", "A"), ("B", "A"), ("B", "A"), ("B", "B")]
    outcomes = [answered(DEFAULT, case(truth), write(said)).outcome for truth, said in singles + comparisons]
    with pytest.warns(UserWarning, match="not in y_true"):
        expected = balanced_accuracy_score(*zip(*singles, strict=True))
    assert DEFAULT.summarize(outcomes) == {"balanced_accuracy": expected, "position_bias": 1 - 1 / 4}
    assert outcomes[-1].metrics["accuracy_at/B"] == 1
    assert "accuracy" not in outcomes[-1].metrics


@pytest.mark.slow
def test_the_audit_passes_on_the_sample(medrl, tmp_path):
    status, printed = medrl("audit", "experiment=comparative", f"run_dir={tmp_path}")
    assert status == 0, printed
