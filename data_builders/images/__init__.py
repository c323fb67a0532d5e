"""Images: decoding them, storing them during a build, and reading them back from a built file."""
