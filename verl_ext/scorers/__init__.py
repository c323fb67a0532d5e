"""This package hosts the frozen scoring models that tasks declare, and gives episodes clients to call them."""
