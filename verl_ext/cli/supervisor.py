# MOVED-TO verl_ext.cli.runs
# ruff: noqa
import importlib, sys
from verl_ext.cli.runs import *
sys.modules[__name__] = importlib.import_module("verl_ext.cli.runs")
