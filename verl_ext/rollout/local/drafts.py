# MOVED-TO verl_ext.rollout.local.engine
# ruff: noqa
import importlib, sys
from verl_ext.rollout.local.engine import *

sys.modules[__name__] = importlib.import_module("verl_ext.rollout.local.engine")
