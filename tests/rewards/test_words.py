import pytest

from rewards.diagnosis import gives_away, is_name, names_disease
from rewards.words import concise_f1, content_f1, content_words, published_f1, similarity

REFERENCE = "Based on your symptoms, it appears you have enteritis."


def test_content_words_ignore_case_accents_plurals_and_framing():
    assert content_words("You likely have Ménière's ULCERS.") == {"meniere", "ulcer"}


def test_a_letter_that_names_a_type_is_content():
    assert content_words("Hepatitis A") == {"hepatitis", "a"}
    assert content_f1("hepatitis A", "hepatitis B") == 0.5


def test_f1_of_two_shared_words_among_three_and_four():
    assert content_f1("acute viral gastritis", "chronic erosive viral gastritis") == pytest.approx(4 / 7)


def test_the_right_word_beats_the_wrong_disease_in_the_references_phrasing():
    parrot = REFERENCE.replace("enteritis", "asthma")
    assert (concise_f1("Enteritis", REFERENCE), concise_f1(parrot, REFERENCE)) == (1, 0)


def test_the_published_f1_prefers_the_phrasing():
    # Nine words, eight spaces and two marks.
    assert published_f1(REFERENCE.replace("enteritis", "asthma"), REFERENCE) == pytest.approx(18 / 19)
    assert published_f1("enteritis", REFERENCE) == pytest.approx(2 / 20)
    assert published_f1("Enteritis", REFERENCE) == 0


def test_naming_both_open_diseases_earns_less_than_a_coin_toss():
    assert content_f1("asthma pneumonia", "asthma") == pytest.approx(2 / 3)
    assert concise_f1("asthma pneumonia", "asthma") == pytest.approx(1 / 3)


@pytest.mark.parametrize("score", [content_f1, concise_f1, published_f1])
def test_silence_scores_nothing(score):
    assert score("", "asthma") == score("", "") == 0


def test_questions_without_content_are_compared_by_all_their_words():
    assert similarity("How are you?", "how are you") == 1
    assert similarity("How are you?", "When was it?") == 0


@pytest.mark.parametrize(
    ("stated", "name", "right"),
    [
        ("It is likely myasthenia gravis.", "Myasthenia gravis", True),
        ("Hirschsprung's", "Hirschsprung disease", True),
        ("BPPV", "Benign Paroxysmal Positional Vertigo (BPPV)", True),
        ("benign paroxysmal positional vertigo", "Benign Paroxysmal Positional Vertigo (BPPV)", True),
        ("acute asthma", "Asthma", True),
        ("Hand, foot and mouth disease", "Hand, foot and mouth disease", True),
        ("asthma or pneumonia", "Asthma", False),
        ("asthma pneumonia", "Asthma", False),
        ("not asthma", "Asthma", False),
        ("cancer", "Lung cancer", False),
        ("Hemophilia B", "Hemophilia A", False),
        ("Non-Hodgkin lymphoma", "Hodgkin lymphoma", False),
        ("Kidney stone", "Kidney infection", False),
        ("Pulmonary hypertension", "Hypertension", False),
        ("Community-acquired pneumonia", "Pneumonia", True),
        ("", "Asthma", False),
    ],
)
def test_accuracy_needs_one_diagnosis_that_names_the_disease(stated, name, right):
    assert names_disease(stated, name) is right


def test_names_are_told_from_sentences():
    assert is_name("C. difficile colitis")
    assert not is_name(REFERENCE)


@pytest.mark.parametrize(
    ("text", "reference", "known", "leaks"),
    [
        ("The last doctor said myasthenia gravis.", "Myasthenia gravis", "", True),
        ("They said it is appendicitis.", "Acute appendicitis", "", True),
        ("My ear hurts.", "Ear infection", "", False),
        ("My kidney hurts.", "Chronic kidney disease", "", False),
        ("My lung hurts.", "Lung cancer", "", False),
        ("I was told it is enteritis.", "You have enteritis, from an infection of the gut.", "", True),
        ("My gut hurts.", "You have enteritis, from an infection of the gut.", "", False),
        ("The constipation began on Monday.", "Constipation", "I have constipation.", False),
    ],
)
def test_a_reply_gives_the_diagnosis_away_only_if_it_was_not_known(text, reference, known, leaks):
    assert gives_away(text, reference, known) is leaks
