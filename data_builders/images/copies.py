# MOVED-TO data_builders.images.store
# ruff: noqa
import importlib, sys
from data_builders.images.store import *
sys.modules[__name__] = importlib.import_module("data_builders.images.store")
