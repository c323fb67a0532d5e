# MOVED-TO data_builders.splits
# ruff: noqa
import importlib, sys
from data_builders.splits import *
sys.modules[__name__] = importlib.import_module("data_builders.splits")
