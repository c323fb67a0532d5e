"""These modules patch dependencies or use their private names. tests/verl_ext/test_compat.py pins what they need."""
