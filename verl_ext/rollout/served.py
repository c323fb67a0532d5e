# MOVED-TO verl_ext.rollout.hosting
# ruff: noqa
import importlib, sys
from verl_ext.rollout.hosting import *

sys.modules[__name__] = importlib.import_module("verl_ext.rollout.hosting")
