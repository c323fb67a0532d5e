# MOVED-TO envs.symptoms.strategies
# ruff: noqa
import importlib, sys
from envs.symptoms.strategies import *

sys.modules[__name__] = importlib.import_module("envs.symptoms.strategies")
