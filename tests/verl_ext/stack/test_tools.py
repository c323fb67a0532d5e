"""Training across tool calls, with the local engine. tests/gpu/test_agreement.py has the same through vLLM."""

import pytest

from tests import tool_model
from tests.verl_ext.stack.runs import toy_run


@pytest.mark.stack
def test_sampled_and_recomputed_log_probs_agree_across_tool_calls(tmp_path):
    quick = ("rollout.n_agent=4", "trainer={total_training_steps:2,val_before_train:false,test_freq:-1}")
    run = toy_run(tmp_path, tool_model.save(tmp_path / "model"), *tool_model.OVERRIDES, *quick).succeeded()
    tool_model.assert_tools_were_called(run)
    gaps = run.series("actor/log_prob_gap_max")
    print("Largest gap of each step:", gaps)
    assert len(gaps) == 2 and max(gaps) < 1e-3
