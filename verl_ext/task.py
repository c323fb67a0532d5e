# MOVED-TO data_builders.task
# ruff: noqa
import importlib, sys
from data_builders.task import *

sys.modules[__name__] = importlib.import_module("data_builders.task")
