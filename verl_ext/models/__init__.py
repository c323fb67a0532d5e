"""This package finds, checks and exports Hugging Face models, and has their tokenisation, attention and vision code."""
