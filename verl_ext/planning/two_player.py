# MOVED-TO verl_ext.planning.roles
# ruff: noqa
import importlib, sys
from verl_ext.planning.roles import *
sys.modules[__name__] = importlib.import_module("verl_ext.planning.roles")
