"""All that knows veRL, Ray or a model. Internal: the public surface is the `medrl` command."""
