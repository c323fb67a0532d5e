# MOVED-TO verl_ext.cli.play
# ruff: noqa
import importlib, sys
from verl_ext.cli.play import *
sys.modules[__name__] = importlib.import_module("verl_ext.cli.play")
