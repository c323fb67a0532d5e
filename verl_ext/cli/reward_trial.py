# MOVED-TO verl_ext.cli.checks
# ruff: noqa
import importlib, sys
from verl_ext.cli.checks import *
sys.modules[__name__] = importlib.import_module("verl_ext.cli.checks")
