# MOVED-TO verl_ext.cluster.failures
# ruff: noqa
import importlib, sys
from verl_ext.cluster.failures import *
sys.modules[__name__] = importlib.import_module("verl_ext.cluster.failures")
