# MOVED-TO data_builders.consultation.sample
# ruff: noqa
import importlib, sys
from data_builders.consultation.sample import *

sys.modules[__name__] = importlib.import_module("data_builders.consultation.sample")
