# MOVED-TO envs.core.judging
# ruff: noqa
import importlib, sys
from envs.core.judging import *

sys.modules[__name__] = importlib.import_module("envs.core.judging")
