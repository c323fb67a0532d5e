"""Hugging Face models: finding, checking and exporting them, and their tokenisation, attention and vision code."""
