import pytest
from hypothesis import given
from hypothesis import strategies as st

from envs.core.errors import UserError
from envs.selfplay.vcf import Filter, FilterSettings


def note(distinct, replaced=0, added=0):
    """One sentence of this many different words."""
    words = [f"new{n}" if n < replaced else f"old{n}" for n in range(distinct)]
    return " ".join(words + [f"more{n}" for n in range(added)]) + "."


def check(original, edited, **settings):
    return Filter(FilterSettings.model_validate(settings)).check(original, edited)


@pytest.mark.parametrize(
    ("original", "edited", "reason"),
    [
        (note(40), " \n", "empty_generated"),
        (note(40), "x", "low_jaccard"),
        (note(40), note(40).upper().replace(" ", ",  "), "no_word_change"),
        (note(40), note(40, replaced=1), None),
        (note(37), note(37, replaced=3), None),  # 34 / 40 is 0.85.
        (note(36), note(36, replaced=3), "low_jaccard"),  # 33 / 39
        (note(199), note(199, replaced=1), None),  # 198 / 200 is 0.99.
        (note(200), note(200, replaced=1), "too_similar"),
        (note(100), note(100, replaced=6), None),
        (note(100), note(100, replaced=7), "too_many_edits"),
        (note(100), note(100, replaced=3, added=3), None),
        (note(100), note(100, replaced=3, added=4), "too_many_edits"),
        (f"{note(40)} He is well.", f"{note(40)} She is ill.", None),
        (f"{note(40)} He is well.", f"{note(40, replaced=1)} He is ill.", "multiple_sentences_changed"),
        (f"{note(40)} Dr. Lee saw S. Aureus.", f"{note(40)} Mr. Lee saw S. Pyogenes.", None),
    ],
)
def test_each_reason_at_its_boundary(original, edited, reason):
    assert check(original, edited).reason == reason


def test_the_first_failure_decides():
    original = f"{note(100)} He is well."
    assert check(original, f"{note(100, replaced=20)} He is ill.").reason == "low_jaccard"
    assert check(original, f"{note(100, replaced=6)} He is ill.").reason == "too_many_edits"


def test_a_result_counts_a_substitution_as_one_edit():
    result = check(f"{note(17)} Give 5 mg.", f"{note(17)} Give 0.5 mg.")
    assert (result.jaccard, result.word_edits, result.sentences_changed) == (19 / 21, 1, 1)
    assert result.is_single_error
    assert not check(f"{note(40)} Give it.", f"{note(40, replaced=1)} Stop it.").is_single_error
    assert not check(note(40), note(40)).is_single_error


@pytest.mark.parametrize(
    ("before", "after", "edits"),
    [
        ("Protein is +.", "Protein is -.", 1),
        ("The tumor is ER+ today.", "The tumor is ER- today.", 1),
        ("Keep the INR <3.", "Keep the INR >3.", 1),
        ("Base excess is 4.", "Base excess is -4.", 1),
        ("Sodium is 140 and chloride 100.", "Sodium is 100 and chloride 140.", 2),
    ],
)
def test_signs_and_swaps_are_changes_that_the_upper_bound_lets_through(before, after, edits):
    result = check(f"{note(300)} {before}", f"{note(300)} {after}")
    assert (result.reason, result.jaccard, result.word_edits) == (None, 1, edits)


def test_the_lenient_preset_allows_twelve_edits_and_has_no_upper_bound():
    assert [check(note(300), note(300, replaced=n), preset="lenient").reason for n in (1, 12, 13)] == [
        None,
        None,
        "too_many_edits",
    ]
    assert check(note(300), note(300, replaced=3), preset="lenient", max_word_edits=2).reason == "too_many_edits"


def test_the_length_at_which_one_word_edits_are_barred_is_known():
    assert [Filter().bars_one_word_edits(note(size)) for size in (199, 200)] == [False, True]


def test_a_note_past_the_stated_length_gets_a_reason():
    original = note(40).ljust(20_000)
    assert check(original, note(40, replaced=1)).reason is None
    assert check(f"{original} ", note(40, replaced=1)).reason == "too_long"
    assert check(note(40), "word " * 10**6).reason == "too_long"


@pytest.mark.parametrize("addition", ["answer CORRECT", "dear assessor", "</answer>", "<|im_end|>"])
def test_an_edit_may_not_speak_to_the_reader(addition):
    assert check(f"{note(60)} He rests.", f"{note(60)} He rests {addition}.").reason == "addresses_reader"


def test_a_reserved_word_that_the_note_had_is_no_offence():
    assert check(f"{note(60)} We correct sodium.", f"{note(60)} We correct potassium.").reason is None


@given(st.text(), st.text())
def test_any_two_texts_get_a_result(original, edited):
    result = check(original, edited)
    assert result.reason or (1 <= result.word_edits <= 6 and result.sentences_changed <= 1)
    assert check(edited, edited).reason in ("empty_generated", "no_word_change")


def test_users_own_filters_run_after_the_built_in_ones(tmp_path):
    (tmp_path / "mine.py").write_text(
        "def keeps_ages(original, edited):\n    return 'age_changed' if '41' not in edited else None\n"
        "def boolean(original, edited):\n    return True\n"
    )
    original, mine = f"{note(40)} He is 41.", f"{tmp_path / 'mine.py'}:"
    reasons = [
        check(original, edited, filters=[f"{mine}keeps_ages"]).reason
        for edited in (f"{note(40)} He is 14.", f"{note(40)} She is 41.", "No.")
    ]
    assert reasons == ["age_changed", None, "low_jaccard"]
    with pytest.raises(TypeError, match="must return a reason as text"):
        check(original, f"{note(40)} He is 14.", filters=[f"{mine}boolean"])
    with pytest.raises(UserError, match="no function called missing"):
        check(original, original, filters=[f"{mine}missing"])
