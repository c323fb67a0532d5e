# MOVED-TO data_builders.writer
# ruff: noqa
import importlib, sys
from data_builders.writer import *
sys.modules[__name__] = importlib.import_module("data_builders.writer")
