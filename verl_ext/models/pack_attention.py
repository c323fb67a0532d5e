# MOVED-TO verl_ext.models.attention
# ruff: noqa
import importlib, sys
from verl_ext.models.attention import *
sys.modules[__name__] = importlib.import_module("verl_ext.models.attention")
