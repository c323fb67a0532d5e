"""All that knows veRL, Ray or a model. Of this, the `medrl` command and `verl_ext.api` are public."""
