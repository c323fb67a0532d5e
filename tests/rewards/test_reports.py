import csv
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sacrebleu.metrics import BLEU
from sklearn.metrics import f1_score

from benchmarks.report_rules import negbio_f1
from rewards import ngrams
from rewards.reports.agreement import LEVELS, entity_f1, hedging_agreement, pathology_f1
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
    ],
)
def test_rules_read_negation_and_hedges(text, labels):
    assert {name: status for name, status in read(text).labels.items() if name != "No Finding"} == labels


def test_no_finding_needs_something_said_and_nothing_found():
    texts = ("The lungs are clear.", "Right PICC.", "Possible edema.", "", "Lorem ipsum", "右侧胸腔积液")
    assert ["No Finding" in read(text).labels for text in texts] == [True, True, False, False, False, False]


def test_rules_give_the_positives_of_the_chexpert_labelers_examples(real_data):
    with (real_data / "scorer_examples/chexpert_labeler_expected.csv").open() as file:
        for row in csv.DictReader(file):
            assert read(row["Reports"]).positives == [name for name in PATHOLOGIES if row[name] in ("1.0", "-1.0")]


def test_rules_agree_with_negbio_on_the_held_out_half(real_data):
    assert negbio_f1(real_data / "iu_xray", held_out=True) >= 0.72


@given(st.lists(st.sampled_from([" ".join(phrase) for phrase in PHRASES]) | st.text(), max_size=30))
def test_any_text_agrees_with_itself(words):
    entities = read(" ".join(words)).entities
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
