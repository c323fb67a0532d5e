# MOVED-TO envs.selfplay.metrics
# ruff: noqa
import importlib, sys
from envs.selfplay.metrics import *

sys.modules[__name__] = importlib.import_module("envs.selfplay.metrics")
