# MOVED-TO verl_ext.rollout.tool_calls
# ruff: noqa
import importlib, sys
from verl_ext.rollout.tool_calls import *

sys.modules[__name__] = importlib.import_module("verl_ext.rollout.tool_calls")
