"""Self-play: an injector edits a clinical note, and an assessor says whether it holds an error."""
