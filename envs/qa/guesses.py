# MOVED-TO envs.qa.strategies
# ruff: noqa
import importlib, sys
from envs.qa.strategies import *

sys.modules[__name__] = importlib.import_module("envs.qa.strategies")
