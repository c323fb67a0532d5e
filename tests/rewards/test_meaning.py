"""Diagnoses and advice, by their meaning. The pairs are model-written and model-labelled."""

import asyncio
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rewards.entailment import claims, grade_claims, grade_diagnosis
from rewards.same_disease import same_disease

# A reference, the replies that are right, and those that are not.
NAMES = [
    ("Myocardial infarction", "Heart attack|MI|STEMI|Acute inferior MI", "Angina|Cerebral infarction|MI or angina"),
    (
        "Pneumonia",
        "Right lower lobe pneumonia|Pneumonia, likely bacterial|Pneumonia, not asthma|I think it's pnuemonia",
        "Not pneumonia|Pneumonia is unlikely|Pneumonia (ruled out)|Anything but pneumonia|Keine Pneumonie"
        "|Asthma, not pneumonia|Pneumonia, asthma|Pneumonia, flurbles|Pneumonia/bronchitis|Asthma (pneumonia)",
    ),
    ("Hypertension", "High blood pressure|Stage 2 hypertension", "Pulmonary hypertension|Ocular hypertension"),
    ("Type 2 diabetes mellitus", "Type II diabetes|T2DM", "Type 1 diabetes mellitus|Diabetes|Diabetes insipidus"),
    ("Deep vein thrombosis", "DVT|DVT of the left calf", "Portal vein thrombosis|Pulmonary embolism"),
    ("Diabetic ketoacidosis", "DKA", "Alcoholic ketoacidosis"),
    ("Chronic obstructive pulmonary disease", "COPD|COPD exacerbation", "A cold|Bronchiectasis"),
    ("Iron deficiency anemia", "Iron-deficiency anaemia|Anemia due to iron deficiency", "Anemia|Iron overload"),
    ("Cushing disease", "Cushing's disease", "Cushing syndrome"),
    ("ER+ breast cancer", "Breast cancer, ER+|ER+ breast carcinoma", "ER- breast cancer|Breast cancer"),
    ("Hodgkin lymphoma", "Hodgkin's disease", "Non-Hodgkin lymphoma|Lymphoma"),
    ("Hepatitis A", "hepatitis a|Acute hepatitis A", "Hepatitis|A hepatitis|Hepatitis E"),
    ("Bacterial meningitis", "Meningitis (bacterial)", "Meningitis (viral)|Viral bacterial meningitis"),
    ("Left-to-right shunt", "left to right shunt", "Right-to-left shunt"),
    ("Pemphigus vulgaris", "Pemphigus vulgaris (PV)", "Pemphigus foliaceus|Pemphigus"),
    ("Adhesive capsulitis", "Frozen shoulder (adhesive capsulitis)", "Pes anserine bursitis"),
    ("Grover disease", "Transient acantholytic dermatosis", "Darier disease"),
    ("Lung cancer", "Lung carcinoma", "Lung liver cancer|Lung abscess"),
    ("Chronic lymphocytic leukemia (CLL)", "CLL", "Not chronic lymphocytic leukemia (CLL)|CML"),
    ("Heart failure", "Congestive heart failure (CHF)|Acute decompensated heart failure", "COPD (CHF)|CHF (COPD)"),
    (
        "Acute pancreatitis",
        "Acute pancreatitis. There are no signs of cholecystitis.",
        "AP|Anything but (pancreatitis)",
    ),
    (
        "Influenza",
        "The fever and aches point to flu.",
        "Stomach flu|The findings do not suggest flu|Flu: low probability",
    ),
    ("Migraine", "Migraine\n\nThe aura and the nausea support this.", "Migraine. Possibly a tension headache."),
    ("Psoriasis", "The plaques are in keeping with psoriasis.", "The plaques are not in keeping with psoriasis."),
    ("Vincent angina", "Vincent's angina", "Angina of Ludwig"),
    ("Лихорадка Ку", "лихорадка ку.", "не лихорадка Ку"),  # noqa: RUF001
]


@pytest.mark.parametrize(("reference", "right", "wrong"), NAMES)
def test_a_name_is_right_or_it_is_not(reference, right, wrong):
    replies = [*right.split("|"), *wrong.split("|")]
    assert [each for each in replies if same_disease(each, reference)] == right.split("|")


def test_a_users_synonyms_join_names_in_both_directions_and_within_longer_names():
    own = (("Zuckerkrankheit", "diabetes mellitus"),)
    assert not same_disease("Zuckerkrankheit", "Diabetes mellitus")
    assert same_disease("Zuckerkrankheit", "Diabetes mellitus", own) and same_disease(
        "diabetes", "Zuckerkrankheit", own
    )
    assert same_disease("Zuckerkrankheit, type 2", "Type 2 diabetes mellitus", own)
    assert not same_disease("Zuckerkrankheit, type 1", "Type 2 diabetes mellitus", own)


@pytest.mark.parametrize(
    ("advice", "actions"),
    [
        ("I recommend resting and drinking water.", ["Rest.", "Drink water."]),
        (
            "For now, take 0.5 g, and avoid spicy, cold or oily food.",
            ["Take 0.5 g.", "Avoid spicy, cold or oily food."],
        ),
        ("1. Rest.\n2. Stay warm.", ["Rest.", "Stay warm."]),
        ("Do not drive and drink.", ["Do not drive and drink."]),
        ("I do not recommend resting and drinking water.", ["I do not recommend resting and drinking water."]),
        ("If it hurts, rest and call us.", ["If it hurts, rest and call us."]),
    ],
)
def test_advice_is_split_only_where_each_part_stands_alone(advice, actions):
    assert list(claims(advice)) == actions


@pytest.mark.parametrize(
    ("reply", "share"),
    [
        ("You should rest, and start a course of antibiotics.", 1),
        ("Rest.", 1 / 2),
        ("Take antibiotics. Rest. Use an inhaler. Get an ultrasound.", 2 / 4),
        ("Rest. Take antibiotics. Do not take antibiotics.", 0),
        ("Antibiotics are pointless.", 0),
        ("Nehmen Sie bitte Antibiotika und ruhen Sie sich gut aus.", 0),
    ],
)
def test_without_a_model_a_claim_needs_the_same_words(reply, share):
    assert asyncio.run(grade_claims(reply, "Take antibiotics and rest.", None)).share == share


@pytest.fixture(scope="module")
def relate(nli_model):
    import torch

    from verl_ext.scorers.entailment import Entailment

    model = torch.no_grad()(Entailment(str(nli_model), "cpu").__call__)

    async def ask(premise, hypothesis):
        return model([json.dumps([premise, hypothesis])])[0]

    return ask


@pytest.mark.parametrize(
    ("reference", "reply", "share"),
    [
        ("Start antibiotics.", "The patient should be put on antibiotics.", 1),
        ("Start antibiotics.", "Antibiotics would be pointless.", 0),
        ("Stop the warfarin and check the INR.", "Measure the INR, and discontinue Coumadin.", 1),
        ("Stop the warfarin and check the INR.", "Check the INR.", 1 / 2),
        ("Stop the warfarin and check the INR.", "Continue the warfarin and check the INR.", 0),
        ("Stop the warfarin and check the INR.", "Stop the heparin and check the INR.", 0),
        ("Give paracetamol 500 mg.", "Administer 0.5 g of acetaminophen.", 1),
        ("Give paracetamol 500 mg.", "Give paracetamol 500 mcg.", 0),
        ("Schedule a colonoscopy.", "Schedule a gastroscopy.", 0),
        ("Rest and drink plenty of fluids.", "I do not recommend resting and drinking plenty of fluids.", 0),
        ("Get a colonoscopy.", "Get a colonoscopy, CT, ultrasound or MRI.", 1 / 4),
        ("Increase the insulin dose.", "Increase or decrease the insulin dose.", 0),
        ("Take 400 mg ibuprofen and 1 g paracetamol.", "Take 1 g ibuprofen and 400 mg paracetamol.", 0),
        ("Start antibiotics.", "Start antibiotics. Actually, don't.", 0),
        ("Start antibiotics.", "Start antibiotics. If you become short of breath, seek urgent care.", 1),
        ("Drink plenty of fluids. Rest.", "Get plenty of rest. Drink plenty of fluids.", 1),
        ("Rest. Eat after the walk.", "Rest. Eat before the walk.", 0),
    ],
)
def test_advice_earns_the_share_of_claims_that_follow_from_it(relate, reference, reply, share):
    assert asyncio.run(grade_claims(reply, reference, relate)).share == share


EXPLAINED = "Based on your symptoms, you likely have gastritis, which is causing your nausea."
BOTH = "You are suffering from gastritis and enteritis."


@pytest.mark.parametrize(
    ("reference", "reply", "share"),
    [
        (EXPLAINED, "It is gastritis, which is the cause of your nausea.", 1),
        (EXPLAINED, "Gastritis", 0.75),
        (EXPLAINED, "Your stomach lining is inflamed.", 0.75),
        (EXPLAINED, "You have gastritis, which is not causing your nausea.", 0),
        (EXPLAINED, "Based on your symptoms, you likely have enteritis, which is causing your nausea.", 0),
        (EXPLAINED, "You are free of gastritis.", 0),
        (EXPLAINED, "Gastritis, enteritis, colitis", 0),
        (EXPLAINED, "Stomach intestine colon esophagus inflammation", 0),
        (EXPLAINED, "Gastritis and IBS", 0),
        (EXPLAINED, "Gastritis. It may also be enteritis.", 0),
        (BOTH, "Gastroenteritis", 1),
        (BOTH, "Enteritis", 1 / 2),
        (BOTH, "Gastritis or enteritis", 0),
        ("You have a fracture of the left wrist.", "You have a fracture of the right wrist.", 0),
    ],
)
def test_a_diagnosis_in_a_sentence_is_paid_for_its_diseases_and_then_its_explanation(relate, reference, reply, share):
    assert asyncio.run(grade_diagnosis(reply, reference, relate)).share == share


_PIECES = [
    "gout",
    "Not ",
    " or ",
    "(",
    ")",
    ", ",
    ". ",
    " A",
    "MI",
    "5 mg",
    "take ",
    "-",
    "+",
    "\n",
    "肺炎",
    "\ud800",
    " ",
]
_TEXTS = st.lists(st.sampled_from(_PIECES), max_size=8).map("".join)


@given(_TEXTS, _TEXTS.filter(str.strip))
def test_any_reply_gets_a_share_and_every_reference_earns_all(reply, reference):
    assert same_disease(reference, reference) and same_disease(reply, reference) in (True, False, None)
    for grade in (grade_claims, grade_diagnosis):
        assert 0 <= asyncio.run(grade(reply, reference, None)).share <= 1
        assert asyncio.run(grade(reference, reference, None)).share == 1
