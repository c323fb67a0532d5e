# MOVED-TO data_builders.consultation.sources
# ruff: noqa
import importlib, sys
from data_builders.consultation.sources import *

sys.modules[__name__] = importlib.import_module("data_builders.consultation.sources")
