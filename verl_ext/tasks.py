"""The public names with which users declare a task."""

from data_builders.task import Display, Task, cases_source

__all__ = ["Display", "Task", "cases_source"]
