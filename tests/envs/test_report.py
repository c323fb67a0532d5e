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
DENIAL = write("No left effusion. No edema.", "Hm.", "No effusion.")
MIX = "env.accuracy={pathologies:0.4,entities:0.4,hedging:0.2}"
GERMAN = "Kein Pneumothorax. Das Herz ist nicht vergrößert."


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
        # Only the denials' share is left, at an F1 of 2/3, and a contradiction takes four fifths of that.
        (DENIAL, [1, 0.15 * 2 / 3 * 0.2, 0]),
        (write(*["radiopulmogram " * 9] * 3), [1, 0, 0]),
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


@pytest.mark.parametrize("lacking", [{}, {"findings": "", "impression": FINDINGS}, {"impression": ""}])
@pytest.mark.parametrize(
    "reply",
    [FINDINGS, f"**Findings:** {FINDINGS}\n**Impression:** {FINDINGS}", f"<impression>{FINDINGS}</impression>"],
)
def test_a_wrong_format_costs_no_accuracy(reply, lacking):
    assert scores(reply, case=CASE.model_copy(update=lacking)) == [0, 1, 0]


def test_shares_make_accuracy_a_mix_of_overlaps():
    # No pathology agrees. Two of three entities do in the findings, and none in the impression. One of two hedges.
    assert scores(DENIAL, env_of("experiment=report", MIX))[1] == pytest.approx(0.4 * (2 / 3) / 2 + 0.2 / 2)
    curv = env_of("experiment=curv", "env.scorers={entities:rules,pathologies:rules}")
    assert scores(DENIAL, curv)[1] == pytest.approx(0.7 * (2 / 3) / 2 + 0.3 / 2)


@pytest.mark.parametrize(
    ("setting", "shares"),
    [("env.scorers.pathologies=chexbert", (0.4, 0.4, 0.2)), ("env.accuracy.hedging=0", (0.4, 0.4, 0))],
)
def test_a_scoring_model_or_one_share_chooses_the_whole_mix(setting, shares):
    mix = env_of("experiment=report", setting).config.mix
    assert (mix.pathologies, mix.entities, mix.hedging) == shares and ENV.config.mix is None


@pytest.mark.parametrize("text", [GERMAN, "左侧胸腔积液"])
def test_a_reply_in_another_language_earns_nothing_and_is_counted(text):
    record = answered(ENV, CASE.model_copy(update={"findings": "Pneumothorax."}), write(text, THINKING, text))
    assert (sum(record.reward_parts.values()), record.episode.metrics["other_language"]) == (0, 1)
    assert answered(ENV, CASE, RIGHT).episode.metrics["other_language"] == 0


def test_a_finding_that_no_list_has_is_counted():
    replies = (write("Aortic dissection.", THINKING, IMPRESSION), write("No dissection.", THINKING, IMPRESSION))
    assert [answered(ENV, CASE, reply).episode.metrics["unknown_finding"] for reply in replies] == [1, 0]


def test_references_in_another_language_are_refused_with_a_way_out_that_works():
    german = CASE.model_copy(update={"findings": GERMAN, "impression": "Unauffälliger Befund."})
    english = [CASE.model_copy(update={"findings": f"There is a nodule of {size} mm."}) for size in range(99)]
    assert not ENV.data_problems([*english, german])
    [problem] = ENV.data_problems(english[:8] + [german] * 2)
    way_out = env_of("experiment=report", *(word for word in problem.split() if word.endswith("=0")))
    assert not way_out.data_problems([german]) and way_out.data_warnings([german])
    assert answered(way_out, german, write(GERMAN, GERMAN, GERMAN)).reward_parts["format_cxr"] == 0.33


@pytest.mark.parametrize(("overrides", "passes"), [((), True), ((MIX,), False)])
def test_the_audit_fails_a_reward_that_pays_for_swapped_sides(medrl, tmp_path, overrides, passes):
    status, printed = medrl("audit", "experiment=report", "data.val_max_samples=40", f"run_dir={tmp_path}", *overrides)
    assert (status == 0, "sides_swapped earns" in printed) == (passes, not passes), printed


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
