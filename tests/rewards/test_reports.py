import csv
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sacrebleu.metrics import BLEU
from sklearn.metrics import f1_score

from benchmarks.report_rules import negbio_f1, no_finding_counts, pair_scores
from rewards import ngrams
from rewards.reports.agreement import LEVELS, entity_f1, finding_agreement, hedging_agreement, pathology_f1
from rewards.reports.coherence import without_copies
from rewards.reports.lexicon import PHRASES
from rewards.reports.reading import FIVE, PATHOLOGIES, Entity
from rewards.reports.rules import read

EFFUSION, HEART, AIR = "Pleural Effusion", "Cardiomegaly", "Pneumothorax"


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("Small left effusion.", {EFFUSION: "present"}),
        ("No pneumothorax, large effusion, or edema is seen.", dict.fromkeys((AIR, EFFUSION, "Edema"), "absent")),
        ("No pneumothorax, small effusion", {AIR: "absent", EFFUSION: "present"}),
        ("No pneumothorax but an effusion.", {AIR: "absent", EFFUSION: "present"}),
        ("No effusion and the heart is enlarged.", {EFFUSION: "absent", HEART: "present"}),
        ("The heart is not enlarged.", {HEART: "absent"}),
        ("The heart is normal in size and the pulmonary arteries are enlarged.", {HEART: "absent"}),
        ("Borderline heart size.", {HEART: "uncertain"}),
        ("The effusion has resolved. Pneumothorax is not seen.", {EFFUSION: "absent", AIR: "absent"}),
        ("No change in the 3.5 cm effusion.", {EFFUSION: "present"}),
        ("Opacity, which may be pneumonia.", {"Lung Opacity": "present", "Pneumonia": "uncertain"}),
        ("No opacity to suggest pneumonia.", {"Lung Opacity": "absent", "Pneumonia": "absent"}),
        ("Edema cannot be excluded.", {"Edema": "uncertain"}),
        ("Atelectasis versus pneumonia.", {"Atelectasis": "uncertain", "Pneumonia": "uncertain"}),
        ("No right pneumothorax. Left pneumothorax.", {AIR: "present"}),
        ("There is no\n pleural effusion\nCardiomegaly", {EFFUSION: "absent", HEART: "present"}),
        ("Pericardial effusion.", {}),
        ("Edema can't be completely excluded.", {"Edema": "uncertain"}),
        ("No significant increase in the left effusion.", {EFFUSION: "present"}),
        ("Pleural effusion: none. Pneumothorax: No\nEdema", {EFFUSION: "absent", AIR: "absent", "Edema": "present"}),
        ("Pneumothorax, effusion, or edema is not seen.", dict.fromkeys((AIR, EFFUSION, "Edema"), "absent")),
        ("Edema is seen, effusion has resolved.", {"Edema": "present", EFFUSION: "absent"}),
        ("No pneumothorax, cardiomegaly is present.", {AIR: "absent", HEART: "present"}),
        ("No pneumothorax, large right pleural effusion.", {AIR: "absent", EFFUSION: "present"}),
        ("No pneumothorax, effusion, edema.", dict.fromkeys((AIR, EFFUSION, "Edema"), "absent")),
        ("No acute, displaced left rib fracture.", {"Fracture": "absent"}),
        ("No edema, right lower lobe pneumonia.", {"Edema": "absent", "Pneumonia": "present"}),
        ("No pneumothorax is seen, and effusion persists.", {AIR: "absent", EFFUSION: "present"}),
        ("Cardiomegaly without edema, with effusion.", {HEART: "present", "Edema": "absent", EFFUSION: "present"}),
        ("Effusion, edema and pneumothorax are absent.", dict.fromkeys((AIR, EFFUSION, "Edema"), "absent")),
        ("Large effusion, pneumothorax absent.", {EFFUSION: "present", AIR: "absent"}),
        ("Edema was suspected, but is not present.", {"Edema": "absent"}),
        ("The edema has almost completely resolved.", {"Edema": "present"}),
        ("The effusion is not clearly identified today.", {EFFUSION: "absent"}),
        ("Possible pneumonia, large left effusion.", {"Pneumonia": "uncertain", EFFUSION: "present"}),
        ("Pneumonia is likely.", {"Pneumonia": "uncertain"}),
        ("The heart is stable, but enlarged.", {HEART: "present"}),
        ("Heart size is above normal limits.", {HEART: "present"}),
        ("The heart does not exceed the upper limit of normal.", {HEART: "absent"}),
        ("The lead projects over the expected location of the heart.", {"Support Devices": "present"}),
        ("| Large right pneumothorax | No | see text |\n| Edema | Yes |", {AIR: "absent", "Edema": "present"}),
        ("Effusion? No. Edema - no. Pneumothorax: negative.", dict.fromkeys((AIR, EFFUSION, "Edema"), "absent")),
        ("The effusion is not convincingly shown.", {EFFUSION: "absent"}),
        ("Effusion, no prior films. Prior studies: none.", {EFFUSION: "present"}),
        ("If an effusion develops, follow up. Skin fold mimicking a pneumothorax.", {}),
        ("History of pneumonia, now with an effusion.", {EFFUSION: "present"}),
    ],
)
def test_rules_read_negation_and_hedges(text, labels):
    assert {name: status for name, status in read(text).labels.items() if name != "No Finding"} == labels


def test_no_finding_needs_something_said_and_nothing_found():
    texts = ("The lungs are clear.", "Right PICC.", "Possible edema.", "", "Lorem ipsum", "右侧胸腔积液")
    assert ["No Finding" in read(text).labels for text in texts] == [True, True, False, False, False, False]


@pytest.mark.parametrize(
    "text",
    [
        "Findings consistent with active tuberculosis in the right upper lobe.",
        "Pulmonary fibrosis and emphysema.",
        "The heart is normal. Histoplasmosis.",
        "Clear lungs, with an aortic dissection.",
        "No effusion. The trachea is displaced.",
        "Situs inversus, lungs are clear.",
        "Clear lungs. The trachea is not midline.",
        "Clear lungs. Aortic dissection, recommend CT.",
        "Dextrocardia in an otherwise normal chest.",
    ],
)
def test_an_abnormal_report_is_not_no_finding_even_if_no_list_has_its_words(text):
    assert "No Finding" not in read(text).labels


@pytest.mark.parametrize(
    "text",
    [
        "No aortic dissection or histoplasmosis.",
        "The thymus, heart and lungs are normal.",
        "Normal heart, hila and lung volumes.",
        "Clear lungs. Results were discussed with Dr Okafor by telephone.",
    ],
)
def test_an_unknown_word_that_is_denied_or_normal_or_no_observation_is_no_finding(text):
    assert "No Finding" in read(text).labels


def test_the_reports_that_iu_indexes_as_abnormal_are_read_so(real_data):
    counts = no_finding_counts(real_data / "iu_xray", held_out=True)
    assert counts["abnormal_misread"] < 0.005 * counts["abnormal"] and counts["normal_misread"] < 0.1 * counts["normal"]


def test_rewordings_are_paid_and_changed_meanings_are_not():
    assert min(pair_scores("same")) >= 0.8 and max(pair_scores("different")) <= 0.2


FOUR = "Cardiomegaly. Left effusion. Edema. Nodule."
SIX = f"{FOUR} Small pneumothorax. Fracture."


@pytest.mark.parametrize(
    ("truth", "said", "score"),
    [
        (FOUR, "Cardiomegaly. Left effusion. Edema.", 6 / 7),
        (FOUR, "Cardiomegaly. Left effusion. Edema. No nodule.", 0.85 * 6 / 7 * 0.2),
        (FOUR, FOUR.replace("Left", "Right"), 3 / 4 * 0.2),
        (FOUR, f"{FOUR} No edema.", 0.85 * 0.2),
        (SIX, SIX.replace("Small", "Large"), 5 / 6 * (1 - 3 / 6)),
        ("Left effusion.", "Effusion.", 0.7),
        ("Small effusion.", "Small moderate large effusion.", 0.9),
        ("Pneumonia.", "Opacity.", 0.5),
        ("Pneumonia.", "Possible pneumonia.", 0.75),
        ("Pneumothorax. Scoliosis.", "Scoliosis.", 2 * 0.3 / (1.3 + 0.3)),
        ("Emphysema. No effusion.", "No effusion.", 0.15),
        ("Small effusion.", "Small effusion. No large effusion.", 0.85),
        ("Effusion. No effusion.", "Effusion. No effusion.", 1),
        ("No effusion. No edema.", "No effusion.", (2 / 3) ** (1 / 3)),
        ("No effusion.", "", 0),
        ("Left effusion.", "Left effusion. The left pleural space is normal.", 0.85 * 0.2),
        ("No effusion.", "No effusion. Image quality is excellent.", 0.9),
        ("Edema.", "Edema. The costophrenic angles are well delineated.", 0.9),
        ("No effusion.", "No effusion. Aortic dissection.", 0.15),
        ("No effusion.", "No effusion. The left lung is white.", 0.15),
        ("Edema.", "Edema. Abscess.", 2 / 3),
        ("No effusion. Dextrocurvature.", "No effusion.", 0.15),
        ("Dextrocurvature.", "Dextrocurvature. Tenting. Suture.", 2 / 4),
    ],
)
def test_findings_are_scored_by_the_documented_rules(truth, said, score):
    assert finding_agreement(read(said).findings, read(truth).findings) == pytest.approx(score)


def test_rules_give_the_positives_of_the_chexpert_labelers_examples(real_data):
    with (real_data / "scorer_examples/chexpert_labeler_expected.csv").open() as file:
        for row in csv.DictReader(file):
            assert read(row["Reports"]).positives == [name for name in PATHOLOGIES if row[name] in ("1.0", "-1.0")]


def test_rules_agree_with_negbio_on_the_held_out_half(real_data):
    assert negbio_f1(real_data / "iu_xray", held_out=True) >= 0.8


@given(st.lists(st.sampled_from([" ".join(phrase) for phrase in PHRASES]) | st.text(), max_size=30))
def test_any_text_agrees_with_itself(words):
    reading = read(" ".join(words))
    entities, findings = reading.entities, reading.findings
    assert finding_agreement(findings, findings) == pytest.approx(1 if findings else 0)
    assert [entity_f1(entities, entities, level) for level in LEVELS] == [float(bool(entities))] * 3


def test_the_three_levels_on_a_worked_example():
    def seen(tokens, *relations, status="present"):
        return Entity(tokens, "observation", status, relations)

    truth = [seen("a"), seen("b", ("at", "x")), seen("c", ("at", "x"), ("at", "y")), seen("d")]
    said = [seen("a", ("at", "x")), seen("b", ("at", "y")), seen("c", ("at", "x")), seen("d", status="absent")]
    # a, b and c of four each; b and c of four each; c at x, of four and five.
    assert [entity_f1(said, truth, level) for level in LEVELS] == pytest.approx([6 / 8, 4 / 8, 2 / 9])
    assert entity_f1([], truth, "simple") == entity_f1([], [], "simple") == 0


def test_a_denial_and_swapped_sides_disagree():
    def score(said, truth, level):
        return entity_f1(read(said).entities, read(truth).entities, level)

    assert score("No effusion.", "Effusion.", "simple") == 0
    swapped = ("Left effusion. Right mass.", "Right effusion. Left mass.")
    assert (score(*swapped, "simple"), score(*swapped, "complete")) == (1, 0.5)


@pytest.mark.parametrize(
    ("said", "agreement"),
    [("Edema. No mass.", 1), ("Possible edema. No mass.", 0.75), ("No edema. Mass.", 0), ("No mass.", 2 / 3), ("", 0)],
)
def test_hedging_has_three_steps(said, agreement):
    assert hedging_agreement(read(said).entities, read("Edema. No mass.").entities) == pytest.approx(agreement)


def test_pathology_f1_is_scikit_learns():
    said, truth = np.random.default_rng(0).random((2, 30, 14)) < np.linspace(0, 0.6, 14)
    names = np.array(PATHOLOGIES)
    found = pathology_f1([(list(names[ours]), list(names[theirs])) for ours, theirs in zip(said, truth, strict=True)])
    for classes in (PATHOLOGIES, FIVE):
        columns = [PATHOLOGIES.index(name) for name in classes]
        for average in ("micro", "macro"):
            wanted = f1_score(truth[:, columns], said[:, columns], average=average, zero_division=0)
            assert found[f"{average}{len(classes)}"] == pytest.approx(wanted)


@pytest.mark.parametrize("order", [1, 2, 3, 4])
def test_bleu_of_each_order_is_sacrebleus(order):
    rng = random.Random(0)
    said, truth = ([" ".join(rng.choices("abcd", k=rng.randint(5, 12))) for _ in range(9)] for _ in range(2))
    wanted = BLEU(max_ngram_order=order).corpus_score(said, [truth]).score / 100
    assert ngrams.corpus_bleu(map(ngrams.bleu_counts, said, truth), order) == pytest.approx(wanted)


@pytest.mark.parametrize(
    ("thinking", "own"),
    [
        ("EFFUSION! The heart is normal", ""),
        ("the heart is normal there is a small left effusion effusion", ""),
        ("normal normal normal normal", ""),
        ("There is z a small z left1effusion z.", ""),
        ("Clearly the heart is normal.", ""),
        ("After a long and careful look at both images I must say that there is a small left effusion.", ""),
        ("The heart is normal. Blunting on the left means effusion.", " Blunting on the left means effusion."),
    ],
)
def test_copied_sentences_leave_the_thinking(thinking, own):
    assert without_copies(thinking, ["The heart is normal. There is a small left effusion.", "Effusion."]) == own
