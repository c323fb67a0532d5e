# MOVED-TO verl_ext.cli.folders
# ruff: noqa
import importlib, sys
from verl_ext.cli.folders import *
sys.modules[__name__] = importlib.import_module("verl_ext.cli.folders")
