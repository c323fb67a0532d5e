# MOVED-TO data_builders.locating
# ruff: noqa
import importlib, sys
from data_builders.locating import *
sys.modules[__name__] = importlib.import_module("data_builders.locating")
