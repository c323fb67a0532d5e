# MOVED-TO data_builders.formats
# ruff: noqa
import importlib, sys
from data_builders.formats import *
sys.modules[__name__] = importlib.import_module("data_builders.formats")
