# MOVED-TO data_builders.reader
# ruff: noqa
import importlib, sys
from data_builders.reader import *
sys.modules[__name__] = importlib.import_module("data_builders.reader")
