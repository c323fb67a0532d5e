# MOVED-TO verl_ext.planning.compose
# ruff: noqa
import importlib, sys
from verl_ext.planning.compose import *
sys.modules[__name__] = importlib.import_module("verl_ext.planning.compose")
