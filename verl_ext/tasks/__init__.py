"""This package declares the built-in tasks, and offers the public names with which users declare theirs."""

from verl_ext.cli.data_options import cases_source
from verl_ext.task import Display, Task

__all__ = ["Display", "Task", "cases_source"]
