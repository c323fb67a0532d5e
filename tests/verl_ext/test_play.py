"""`medrl play --role`: a person opposite the policy."""

import io

import pytest


def test_the_doctor_hears_what_the_person_types_and_the_person_its_question(medrl, api, monkeypatch):
    api.in_turn(
        "<think>Hm.</think><answer>Question: Since when?</answer>",
        "<think>So.</think><answer>Diagnosis: Gout. Recommendation: Rest.</answer>",
    )
    monkeypatch.setattr("sys.stdin", io.StringIO("Since my trip to Peru.\n"))
    status, printed = medrl(
        "play", "experiment=consultation", f"policy.url={api.url}", "policy.model=m", "--role", "patient"
    )
    assert status == 0, printed
    assert "Since when?\n\npatient> " in printed and "Hm." not in printed and "Gout" in printed
    assert api.bodies[1]["messages"][-1]["content"].startswith("Since my trip to Peru.")


@pytest.mark.parametrize(
    ("role", "complaint"), [("nurse", "which has: doctor, patient"), ("doctor", "Leave out --role")]
)
def test_a_role_that_cannot_be_played_opposite_the_policy_is_refused(medrl, role, complaint):
    status, printed = medrl("play", "experiment=consultation", "--role", role)
    assert (status, complaint in printed) == (2, True), printed


def test_a_role_that_gets_no_turn_is_named(medrl, api):
    status, printed = medrl(
        "play", "experiment=selfplay", f"policy.url={api.url}", "policy.model=m", "--role", "injector"
    )
    assert (status, "The injector had no turn" in printed) == (2, True), printed
