# MOVED-TO verl_ext.planning.tasks
# ruff: noqa
import importlib, sys
from verl_ext.planning.tasks import *
sys.modules[__name__] = importlib.import_module("verl_ext.planning.tasks")
