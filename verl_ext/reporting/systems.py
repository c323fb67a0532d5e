# MOVED-TO verl_ext.reporting.comparison
# ruff: noqa
import importlib, sys
from verl_ext.reporting.comparison import *

sys.modules[__name__] = importlib.import_module("verl_ext.reporting.comparison")
