# MOVED-TO verl_ext.trainer.asynchronous
# ruff: noqa
import importlib, sys
from verl_ext.trainer.asynchronous import *

sys.modules[__name__] = importlib.import_module("verl_ext.trainer.asynchronous")
