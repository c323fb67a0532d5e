# MOVED-TO verl_ext.evaluation.evaluator
# ruff: noqa
import importlib, sys
from verl_ext.evaluation.evaluator import *

sys.modules[__name__] = importlib.import_module("verl_ext.evaluation.evaluator")
