"""All code that uses veRL, Ray or a model. The `medrl` command and `verl_ext.api` are public."""
