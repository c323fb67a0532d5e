# MOVED-TO verl_ext.rollout.local.server
# ruff: noqa
import importlib, sys
from verl_ext.rollout.local.server import *

sys.modules[__name__] = importlib.import_module("verl_ext.rollout.local.server")
