# MOVED-TO verl_ext.cli.evaluation
# ruff: noqa
import importlib, sys
from verl_ext.cli.evaluation import *
sys.modules[__name__] = importlib.import_module("verl_ext.cli.evaluation")
