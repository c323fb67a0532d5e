# MOVED-TO data_builders.images.decoding
# ruff: noqa
import importlib, sys
from data_builders.images.decoding import *
sys.modules[__name__] = importlib.import_module("data_builders.images.decoding")
