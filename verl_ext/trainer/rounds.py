# MOVED-TO verl_ext.trainer.run_logger
# ruff: noqa
import importlib, sys
from verl_ext.trainer.run_logger import *

sys.modules[__name__] = importlib.import_module("verl_ext.trainer.run_logger")
