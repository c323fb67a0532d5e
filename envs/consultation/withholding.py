# MOVED-TO envs.consultation.orders
# ruff: noqa
import importlib, sys
from envs.consultation.orders import *

sys.modules[__name__] = importlib.import_module("envs.consultation.orders")
