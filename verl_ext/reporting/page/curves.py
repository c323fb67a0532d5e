# MOVED-TO verl_ext.reporting.page.run
# ruff: noqa
import importlib, sys
from verl_ext.reporting.page.run import *

sys.modules[__name__] = importlib.import_module("verl_ext.reporting.page.run")
