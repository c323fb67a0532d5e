# MOVED-TO verl_ext.trainer.trainer
# ruff: noqa
import importlib, sys
from verl_ext.trainer.trainer import *

sys.modules[__name__] = importlib.import_module("verl_ext.trainer.trainer")
