# MOVED-TO envs.selfplay.case
# ruff: noqa
import importlib, sys
from envs.selfplay.case import *

sys.modules[__name__] = importlib.import_module("envs.selfplay.case")
