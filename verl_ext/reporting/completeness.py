# MOVED-TO verl_ext.reporting.summary
# ruff: noqa
import importlib, sys
from verl_ext.reporting.summary import *

sys.modules[__name__] = importlib.import_module("verl_ext.reporting.summary")
