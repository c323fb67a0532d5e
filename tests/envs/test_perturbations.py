import pytest

from envs.core.perturbations import (
    converted_unit,
    denied_name,
    denied_sentence,
    most_alike,
    other_number,
    other_side,
    other_unit,
    reordered,
)


@pytest.mark.parametrize(
    ("change", "text", "changed"),
    [
        (denied_name, "Pneumonia", "Not pneumonia"),
        (denied_name, "COPD", "Not COPD"),
        (denied_name, "No abnormality", None),
        (denied_name, "肺炎", None),
        (denied_sentence, "Start antibiotics. Do not drive.", "Do not start antibiotics. Drive."),
        (denied_sentence, "The heart is enlarged. Small effusion.", "The heart is not enlarged. No small effusion."),
        (denied_sentence, "The pain improves with rest.", "It is not true that the pain improves with rest."),
        (denied_sentence, "...", None),
        (denied_sentence, "Recommend a test for C. difficile.", "Do not recommend a test for C. difficile."),
        (other_side, "Left upper lobe", "Right lower lobe"),
        (other_side, "left and right", None),
        (other_side, "Go to hospital right away", None),
        (other_number, "Type 1 diabetes", "Type 2 diabetes"),
        (other_number, "0", "3"),
        (other_number, "1,500 mL", "3000 mL"),
        (other_number, "COVID-19", None),
        (other_unit, "5 mg daily", "5 mcg daily"),
        (other_unit, "120 mm Hg", None),
        (other_unit, "5 grapes", None),
        (converted_unit, "2.5cm", "25 mm"),
        (converted_unit, "250 mL", "0.25 L"),
        (converted_unit, "2 to 3 cm", None),
        (other_number, "-2.5", "-5.0"),
        (denied_sentence, "It may be gout. Please rest.", "It may not be gout. Please do not rest."),
        (denied_sentence, "Advises the user to rest.", "Never advises the user to rest."),
        (reordered, "liver, spleen, and kidney", "kidney, spleen and liver"),
        (reordered, "left and right lung", None),
        (reordered, "liver", None),
    ],
)
def test_a_change_keeps_the_other_words_or_does_not_apply(change, text, changed):
    assert change(text) == changed


def test_the_most_alike_answer_is_no_other_spelling_and_no_narrower_name():
    names = ["Crohn's Disease", "Ileal Crohn disease", "Graves disease", "Gout"]
    assert most_alike("Crohn disease", names) == "Graves disease"
    assert most_alike("Crohn disease", names[:2]) is None
    assert most_alike("Crohn disease", names[1:], all_wrong=True) == "Ileal Crohn disease"
    assert most_alike("X-ray film", ["Xray - film", "CT"]) == "CT"
    assert most_alike("ER+ cancer", ["ER- cancer", "Gastric cancer"]) == "ER- cancer"
