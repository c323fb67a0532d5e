# MOVED-TO verl_ext.trainer.stopping
# ruff: noqa
import importlib, sys
from verl_ext.trainer.stopping import *

sys.modules[__name__] = importlib.import_module("verl_ext.trainer.stopping")
