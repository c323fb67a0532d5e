# MOVED-TO verl_ext.runs.checkpoints
# ruff: noqa
import importlib, sys
from verl_ext.runs.checkpoints import *
sys.modules[__name__] = importlib.import_module("verl_ext.runs.checkpoints")
