# MOVED-TO verl_ext.trainer.batches
# ruff: noqa
import importlib, sys
from verl_ext.trainer.batches import *

sys.modules[__name__] = importlib.import_module("verl_ext.trainer.batches")
