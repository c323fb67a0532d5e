# MOVED-TO verl_ext.models.renderer
# ruff: noqa
import importlib, sys
from verl_ext.models.renderer import *
sys.modules[__name__] = importlib.import_module("verl_ext.models.renderer")
