# MOVED-TO verl_ext.planning.rules
# ruff: noqa
import importlib, sys
from verl_ext.planning.rules import *
sys.modules[__name__] = importlib.import_module("verl_ext.planning.rules")
