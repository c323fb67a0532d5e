# MOVED-TO verl_ext.trainer.old_log_probs
# ruff: noqa
import importlib, sys
from verl_ext.trainer.old_log_probs import *

sys.modules[__name__] = importlib.import_module("verl_ext.trainer.old_log_probs")
