"""Hosting the frozen scoring models that tasks declare, and how episodes reach them."""
