# MOVED-TO envs.consultation.strategies
# ruff: noqa
import importlib, sys
from envs.consultation.strategies import *

sys.modules[__name__] = importlib.import_module("envs.consultation.strategies")
