# MOVED-TO verl_ext.cluster.memory
# ruff: noqa
import importlib, sys
from verl_ext.cluster.memory import *
sys.modules[__name__] = importlib.import_module("verl_ext.cluster.memory")
