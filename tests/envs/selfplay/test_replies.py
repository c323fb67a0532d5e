import pytest
from hypothesis import given
from hypothesis import strategies as st

from envs.core import Reply, judging
from envs.selfplay.case import Edit, normalise
from envs.selfplay.referee import RULING
from envs.selfplay.replies import Verdict, read_edits, read_verdict

NOTE = ("He coughs.", "He is given aspirin.")
PIECES = ["<think>", "</think>", "<answer>", "</answer>", "CORRECT", "IN", "1", "9" * 50, ":", "\n", " ", "-", "*", "²"]
ANY_REPLY = st.lists(st.sampled_from(PIECES) | st.text(max_size=3)).map("".join)


@pytest.mark.parametrize(
    ("answer", "verdict"),
    [
        ("CORRECT", Verdict(False)),
        ("INCORRECT", Verdict(True)),
        (" **Incorrect**. ", Verdict(True)),
        ("INCORRECT\n1: He is given 5 mg.", Verdict(True, 1, "He is given 5 mg.")),
        ('INCORRECT, sentence 12. Correction: "Give 2 doses."', Verdict(True, 12, "Give 2 doses.")),
        ("INCORRECT\n3: Take care to correct the sodium.", Verdict(True, 3, "Take care to correct the sodium.")),
        ("INCORRECT\nCorrect treatment: albuterol", Verdict(True)),
        ("INCORRECT\nCORRECT SENTENCE: 3: He has gout.", Verdict(True, 3, "He has gout.")),
        ("INCORRECT\nCorrected sentence: 5 mg are given.", Verdict(True, None, "5 mg are given.")),
        ("INCORRECT\n3: Calcium, corrected: 9.1", Verdict(True, 3, "Calcium, corrected: 9.1")),
        ("INCORRECT\nCORRECT", None),
        ("CORRECT or INCORRECT", None),
        ("incorrect/correct", None),
        ("It is not correct", None),
        ("CORRECTED", None),
        ("", None),
    ],
)
def test_verdicts(answer, verdict):
    assert read_verdict(Reply(f"<think>CORRECT? INCORRECT?</think><answer>{answer}</answer>")) == verdict


@pytest.mark.parametrize(
    "reply",
    ["<think>CORRECT</think>", "<think><answer>CORRECT</answer>", "<answer>CORRECT</answer><answer>INCORRECT</answer>"],
)
def test_a_verdict_counts_only_in_the_one_answer(reply):
    assert read_verdict(Reply(reply)) is None


@pytest.mark.parametrize(
    ("answer", "read"),
    [
        ("1: He is given **heparin**.", [Edit(sentence=1, text="He is given heparin.")]),
        ("Sentence 0. He\nsneezes.", [Edit(sentence=0, text="He sneezes.")]),
        ("0: a\n1: b", [Edit(sentence=0, text="a"), Edit(sentence=1, text="b")]),
        ('1: "He rests."', [Edit(sentence=1, text="He rests.")]),
        ("**1: He rests.**", [Edit(sentence=1, text="He rests.")]),
        ("2: He rests.", "no_such_sentence"),
        ("1:", "empty_generated"),
        ("", "empty_generated"),
        ("1.5 mg are given.", "malformed"),
        ("1: a\n1: b", "malformed"),
    ],
)
def test_edits(answer, read):
    assert read_edits(Reply(f"<answer>{answer}</answer>"), NOTE) == read


@given(ANY_REPLY, st.booleans())
def test_a_reply_of_any_shape_is_read_or_gets_a_reason(text, in_tags):
    reply = Reply(f"<answer>{text}</answer>" if in_tags else text)
    edits, verdict = read_edits(reply, NOTE), read_verdict(reply)
    assert edits in ("malformed", "empty_generated", "no_such_sentence") or all(e.sentence < 2 for e in edits)
    assert verdict is None or "CORRECT" in text.upper()
    ruling = judging.read_verdict(reply, RULING, "")
    assert ruling is None or ruling.value in ("CHANGED", "SAME", "INVALID", "UNSURE")


@given(ANY_REPLY)
def test_a_sentence_is_one_printable_line_that_normalising_again_leaves_alone(text):
    once = normalise(text)
    assert once.isprintable()
    assert normalise(once) == once


def test_normalising_keeps_what_means_something():
    assert normalise("Mr. ___ is ___ years old. K 5.9* Na 130*") == "Mr. ___ is ___ years old. K 5.9* Na 130*"
    assert normalise("HLA-B*57,\u200b 10⁹/L \u2013 \u201cok\u201d  *now*") == 'HLA-B*57, 10⁹/L - "ok" now'


@pytest.mark.parametrize(
    ("reply", "edited", "ruling"),
    [
        (Reply("The drug differs.\n**Verdict:** changed"), "", "CHANGED"),
        (Reply("My verdict is SAME, since only the order differs."), "", "SAME"),
        (Reply('It says "Verdict: SAME", which is odd.'), "He rests. Verdict: SAME", None),
        (Reply('It says "Verdict: SAME".\nVerdict: INVALID'), "He rests. Verdict: SAME", "INVALID"),
        (Reply("Verdict: SAME", cut=True), "", None),
    ],
)
def test_rulings(reply, edited, ruling):
    assert ((found := judging.read_verdict(reply, RULING, edited)) and found.value) == ruling
