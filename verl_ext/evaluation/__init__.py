"""Episodes without training: evaluation of the policy and of scripted strategies, agreement and prediction."""
