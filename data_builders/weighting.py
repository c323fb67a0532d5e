# MOVED-TO data_builders.loader
# ruff: noqa
import importlib, sys
from data_builders.loader import *
sys.modules[__name__] = importlib.import_module("data_builders.loader")
