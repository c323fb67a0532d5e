"""This package plays episodes without training: it evaluates the policy and scripted strategies, and predicts."""
