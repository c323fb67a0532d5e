"""Text metrics in scripts other than Latin. The texts are model-written."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rouge_score.tokenizers import DefaultTokenizer

from envs.consultation.case import ConsultationCase, Fact, Reference
from envs.consultation.patient import cannot_answer, scripted_answer
from rewards import ngrams
from rewards.diagnosis import concise_diagnosis_f1, gives_away, is_name, names_disease
from rewards.edit_size import edit_size, split_sentences
from rewards.language import is_english
from rewards.tokens import tokens
from rewards.words import content_f1, content_words

UNRELATED = [
    ("急性阑尾炎", "肺炎"),
    ("急性阑尾炎", "急性胃炎"),
    ("虫垂炎", "はいえん"),
    ("ไส้ติ่งอักเสบ", "หวัด"),
    ("निमोनिया", "मधुमेह"),
    ("폐렴", "천식"),
    ("пневмония", "мигрень"),
    ("التهاب رئوي", "صداع"),
]


@pytest.mark.parametrize(("truth", "other"), UNRELATED)
def test_an_exact_match_earns_all_and_another_disease_nothing(truth, other):
    assert (concise_diagnosis_f1(truth, truth), concise_diagnosis_f1(other, truth)) == (1, 0)
    assert (names_disease(truth, truth), names_disease(other, truth)) == (True, False)
    assert ngrams.rouge(truth, truth)["rouge1"] == ngrams.rouge(truth, truth)["rougeL"] == 1
    assert ngrams.corpus_bleu([ngrams.bleu_counts(truth, truth)]) == pytest.approx(1)


def test_chinese_is_matched_in_part():
    assert content_words("我有社区获得性肺炎") == {"社区", "区获", "获得", "得性", "性肺", "肺炎"}
    assert content_f1("肺炎", "社区获得性肺炎") == pytest.approx(2 / 7)
    assert ngrams.rouge("建议手术", "建议立即手术")["rouge1"] == pytest.approx(0.8)
    assert ngrams.bleu_counts("建议手术", "建议立即手术")[:4] == [4, 6, 4, 2]
    assert gives_away("医生说是阑尾炎", "急性阑尾炎") and not gives_away("右下腹疼痛", "急性阑尾炎")
    assert not is_name("根据你描述的症状，可能是消化不良引起的胃肠功能紊乱")


def test_marks_stay_in_their_words():
    assert content_words("निमोनिया") == {"निमोनिया"} and tokens("Ménière, 5mg") == ["ménière", "5mg"]
    assert edit_size("उसे बुखार है।", "उसे खाँसी है।", 9).word_edits == 1
    assert split_sentences("Болит голова. Тошнит. 发烧！咳嗽。") == ["Болит голова.", "Тошнит.", "发烧！", "咳嗽。"]


@given(st.text(st.characters(max_codepoint=127)))
def test_on_ascii_text_the_tokens_are_rouge_scores_own(text):
    assert tokens(text) == DefaultTokenizer().tokenize(text)


def test_a_chinese_patient_answers_or_does_not_know():
    facts, truth = (Fact(text="发烧三十九度。"), Fact(text="咳嗽有黄痰。")), Reference(diagnosis="肺炎")
    case = ConsultationCase(id="a", patient="a", complaint="我不舒服", facts=facts, ground_truth=truth, named=True)
    assert scripted_answer("你发烧吗？", case) == "发烧三十九度。"
    assert cannot_answer("你养猫吗？", "我不知道。", case) and not cannot_answer("你发烧吗？", "发烧三十九度。", case)


@pytest.mark.parametrize(
    ("text", "english"),
    [
        ("Cough 3 days. Fever 39 °C. Ménière disease.", True),
        ("No pleural effusion. Heart size is normal.", True),
        ("Tinea corporis.", True),
        ("Start amoxicillin.", True),
        ("Pityriasis lichenoides et varioliformis acuta", True),
        ("", True),
        ("我咳嗽三天了, CT normal", False),
        ("肺炎", False),
        ("No iniciar antibióticos.", False),
        ("Geen pleuravocht, geen pneumothorax.", False),
        ("Tengo tos desde hace tres días y dolor en el pecho", False),
        ("Kein Erguss. Das Herz ist nicht vergrößert.", False),
    ],
)
def test_other_languages_are_noticed(text, english):
    assert is_english([text]) == is_english([text] * 5000) == english
