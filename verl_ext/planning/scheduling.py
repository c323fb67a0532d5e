# MOVED-TO verl_ext.planning.placement
# ruff: noqa
import importlib, sys
from verl_ext.planning.placement import *
sys.modules[__name__] = importlib.import_module("verl_ext.planning.placement")
