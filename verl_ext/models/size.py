# MOVED-TO verl_ext.models.checks
# ruff: noqa
import importlib, sys
from verl_ext.models.checks import *
sys.modules[__name__] = importlib.import_module("verl_ext.models.checks")
