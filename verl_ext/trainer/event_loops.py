# MOVED-TO verl_ext.rollout.runner
# ruff: noqa
import importlib, sys
from verl_ext.rollout.runner import *

sys.modules[__name__] = importlib.import_module("verl_ext.rollout.runner")
