"""Properties of every parser of replies. `make bench PARTS=parsers` times them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.parsers import FRAMES, PARSERS, PIECES
from envs.comparative import replies as comparative
from envs.consultation import replies
from envs.grounding.replies import Convention
from envs.report import replies as report
from envs.selfplay import replies as selfplay
from envs.selfplay.case import Edit

NOISE = st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=25).map("".join)
WORDS = st.lists(st.sampled_from(["fever", "5", "mg", "no", "café", "x-ray"]), max_size=5).map(
    lambda words: " ".join(["A", *words])
)


@pytest.mark.parametrize("name", PARSERS)
@given(frame=st.sampled_from(FRAMES), noise=NOISE)
def test_any_text_is_read_and_space_around_it_changes_nothing(name, frame, noise):
    text = frame.format(noise)
    assert PARSERS[name](text) == PARSERS[name](f"\n {text}\n")


@pytest.mark.parametrize("name", sorted(PARSERS.keys() - {"choice", "report"}))
@given(answer=NOISE, thought=WORDS)
def test_reasoning_changes_no_answer(name, answer, thought):
    said = [
        PARSERS[name](f"<think>{each}</think><answer>{answer}</answer>")
        for each in ("", f"{thought} [0,0,1,1] INCORRECT 3")
    ]
    assert said[0] == said[1]


@given(WORDS, WORDS, WORDS)
def test_what_is_written_is_read_back(first, second, third):
    for move in (replies.Question(f"{second}?"), replies.Verdict(second, third)):
        assert PARSERS["move"](replies.write_move(first, move)) == move
    edit, verdict = Edit(sentence=1, text=second), selfplay.Verdict(True, 1, second)
    assert PARSERS["edits"](selfplay.write_edit(edit, first)) == [edit]
    assert PARSERS["verdict"](selfplay.write_verdict(verdict, first)) == verdict
    assert PARSERS["choice"](comparative.write("B", first)) == comparative.Parsed(first, "B", "B")
    assert PARSERS["report"](report.write(first, second, third)) == report.Sections(first, second, third, True)


@given(
    st.sampled_from(["radvlm", "qwen2_5_vl", "qwen3_vl", "medgemma"]),
    st.tuples(*[st.integers(0, 10**6).map(lambda n: n / 10**6)] * 4),
    st.tuples(*[st.integers(200, 1024)] * 2),
)
def test_a_box_is_read_back_in_every_convention(name, box, size):
    convention = Convention(name)
    [numbers] = PARSERS["boxes"](convention.write([box], size, "mass"))
    assert convention.read(numbers, size) == pytest.approx(box, abs=0.006)
