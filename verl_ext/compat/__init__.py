"""Every patch to, and private name of, a dependency. tests/verl_ext/test_compat.py pins what each relies on."""
