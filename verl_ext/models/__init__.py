"""Finding and running Hugging Face models."""
