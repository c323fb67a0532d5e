# MOVED-TO verl_ext.planning.defaults
# ruff: noqa
import importlib, sys
from verl_ext.planning.defaults import *
sys.modules[__name__] = importlib.import_module("verl_ext.planning.defaults")
