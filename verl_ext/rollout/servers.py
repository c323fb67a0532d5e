# MOVED-TO verl_ext.rollout.sampling
# ruff: noqa
import importlib, sys
from verl_ext.rollout.sampling import *

sys.modules[__name__] = importlib.import_module("verl_ext.rollout.sampling")
