# MOVED-TO verl_ext.runs.resuming
# ruff: noqa
import importlib, sys
from verl_ext.runs.resuming import *
sys.modules[__name__] = importlib.import_module("verl_ext.runs.resuming")
