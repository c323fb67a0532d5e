# MOVED-TO verl_ext.planning.models
# ruff: noqa
import importlib, sys
from verl_ext.planning.models import *
sys.modules[__name__] = importlib.import_module("verl_ext.planning.models")
