# MOVED-TO verl_ext.trainer.engine
# ruff: noqa
import importlib, sys
from verl_ext.trainer.engine import *

sys.modules[__name__] = importlib.import_module("verl_ext.trainer.engine")
