# MOVED-TO verl_ext.cpu.arithmetic
# ruff: noqa
import importlib, sys
from verl_ext.cpu.arithmetic import *
sys.modules[__name__] = importlib.import_module("verl_ext.cpu.arithmetic")
