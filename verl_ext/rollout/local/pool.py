# MOVED-TO verl_ext.rollout.local.cache
# ruff: noqa
import importlib, sys
from verl_ext.rollout.local.cache import *

sys.modules[__name__] = importlib.import_module("verl_ext.rollout.local.cache")
