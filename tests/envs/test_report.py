import pytest

from envs.core.errors import UserError
from envs.report.case import ReportCase
from envs.report.replies import parse, write
from tests.envs.one_turn import Blank, answered, env_of

ENV = env_of("experiment=report")
FINDINGS, THINKING, IMPRESSION = "Left effusion. No edema.", "I see an effusion on the left, but no edema.", "Effusion."
CASE = ReportCase(
    id="a", patient="a", images=(Blank(),), findings=FINDINGS, impression=IMPRESSION, indication="{{ 7*7 }}"
)
RIGHT = write(FINDINGS, THINKING, IMPRESSION)


def scores(reply, env=ENV, case=CASE):
    metrics = answered(env, case, reply).episode.metrics
    return [metrics[f"{name}_cxr"] for name in ("format", "accuracy", "coherence")]


@pytest.mark.parametrize(
    ("reply", "well_formed"),
    [
        (RIGHT.replace("><", ">\n<") + "\n", True),
        (f"Sure! {RIGHT}", False),
        (RIGHT.replace("><thinking", ">and<thinking"), False),
        (RIGHT + "<impression>Edema.</impression>", False),
        (RIGHT.removesuffix("</impression>"), False),
        (write("a", " ... ", "c"), False),
        ("<thinking>b</thinking><findings>a</findings><impression>c</impression>", False),
    ],
)
def test_the_format_is_each_section_once_in_order_with_text_and_nothing_outside(reply, well_formed):
    assert parse(reply).well_formed == well_formed


@pytest.mark.parametrize(
    ("reply", "wanted"),
    [
        (RIGHT, [1, 1, 1]),
        (f"Here it is: {RIGHT}", [0, 1, 1]),
        (write("", "", ""), [0, 0, 0]),
        (write(FINDINGS, f"{FINDINGS} {IMPRESSION}", IMPRESSION), [1, 1, 0]),
        (
            write(FINDINGS, f"{THINKING} So I doubt it: no effusion.".replace("an effusion", "nothing"), IMPRESSION),
            [1, 1, 0],
        ),
        (write(FINDINGS, "I see an effusion and a mass.", IMPRESSION), [1, 1, 1 / 4]),
        # No pathology agrees. Two of three entities do in the findings, and none in the impression. One of two hedges.
        (write("No left effusion. No edema.", "Hm.", "No effusion."), [1, 0.4 * (2 / 3) / 2 + 0.2 / 2, 0]),
        (write(*["radiopulmogram " * 9] * 3), [1, 0, 0]),
        (write("左侧胸腔积液", "积液", "Épanchement"), [1, 0, 0]),
    ],
)
def test_the_three_rewards(reply, wanted):
    assert scores(reply) == pytest.approx(wanted)


@pytest.mark.parametrize(
    ("findings", "impression", "coherent"),
    [
        ("Left effusion.", "No effusion.", False),
        ("Left effusion.", "Normal chest.", False),
        ("Left effusion.", "Right effusion.", False),
        ("Left effusion. No effusion.", "Left effusion. No effusion.", False),
        ("Left effusion. Emphysema.", "Effusion. No emphysema.", False),
        ("Left effusion. No right effusion.", "Left effusion.", True),
        ("Left effusion. No large effusion.", "Effusion.", True),
        ("Left scarring.", "Normal chest.", True),
    ],
)
def test_a_contradiction_earns_no_coherence(findings, impression, coherent):
    assert (scores(write(findings, "I look to the left.", impression))[2] > 0) == coherent


def test_a_very_long_reply_is_scored():
    assert scores(write(f"{FINDINGS} " * 20_000, THINKING, IMPRESSION)) == pytest.approx([1, 1, 1])


def test_parts_are_weighted_by_name_and_figures_name_their_scorer():
    env = env_of("experiment=report", "env.rewards={format_cxr:2,accuracy_cxr:0}")
    record = answered(env, CASE, RIGHT)
    assert record.reward_parts == {"format_cxr": 2, "accuracy_cxr": 0, "coherence_cxr": 0.34}
    figures = record.episode.metrics | env.summarize([record.outcome])
    wanted = ["bleu1", "bleu4", "rougeL", "pathology_f1_micro5/rules", "entity_f1_partial/rules"]
    assert [figures[name] for name in wanted] == pytest.approx([1] * 5)
    assert not [name for name in figures if "radgraph" in name or "chexbert" in name]


def test_a_section_that_the_reference_lacks_is_not_judged():
    case = CASE.model_copy(update={"impression": ""})
    assert scores(write(FINDINGS, THINKING, "Pneumonia."), case=case)[1] == pytest.approx(1)


def test_each_variant_asks_differently_for_the_same_sections():
    asked = {
        "\n".join(message.content for message in env_of("experiment=report", f"env.variant={name}").opening(CASE))
        for name in ("default", "detailed", "concise", "educational")
    }
    assert len(asked) == 4
    assert all(part in text for text in asked for part in ("<findings>", "<thinking>", "<impression>", "{{ 7*7 }}"))


@pytest.mark.parametrize(
    ("name", "text", "complaint"),
    [
        ("user", "{{ findings }}", "uses findings"),
        ("user", "{{ indication }}", "gives no text"),
        ("system", "{{ views[1] }}", "fails when it is filled in"),
        ("assistant", "{{ findings }} {{ impression }}", "in their tags"),
        ("assistant", write("{{ impression }}", "{{ thinking }}", "{{ findings }}"), "in their tags"),
    ],
)
def test_a_users_template_is_checked_when_it_is_loaded(tmp_path, name, text, complaint):
    (tmp_path / f"{name}.jinja").write_text(text)
    with pytest.raises(UserError, match=complaint):
        env_of("experiment=report", f"env.prompts={tmp_path}")
