# MOVED-TO envs.core.custom_rewards
# ruff: noqa
import importlib, sys
from envs.core.custom_rewards import *

sys.modules[__name__] = importlib.import_module("envs.core.custom_rewards")
