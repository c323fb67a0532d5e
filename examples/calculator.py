"""Two tools for MedCalc-Bench: a calculator, and a calendar for its due dates.

    medrl data qa --data_path medcalc --output_dir data/medcalc
    medrl train experiment=qa data.train_files=data/medcalc/train.parquet data.val_files=data/medcalc/val.parquet \
        'roles.solver.tools=[examples/calculator.py:calculate,examples/calculator.py:add_days]'

The model's text is parsed as arithmetic, and is never run as Python.
"""

import ast
import math
import operator
from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Annotated

from pydantic import Field

_OPERATORS: dict[type[ast.AST], Callable[..., float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: math.pow,  # It overflows at once, where Python's own would compute 9**9**9 for minutes.
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_FUNCTIONS: dict[str, Callable[..., float]] = {"sqrt": math.sqrt, "ln": math.log, "log10": math.log10, "exp": math.exp}
_FUNCTIONS |= {"min": min, "max": max, "abs": abs}


def calculate(expression: Annotated[str, Field(max_length=500, description="Such as (140 - 87) * 48 / 72")]) -> str:
    """Compute an arithmetic expression. It may use + - * / ^, brackets, sqrt, ln, log10, exp, min, max and abs."""
    return f"{_value(ast.parse(expression.strip().replace('^', '**'), mode='eval').body):.6g}"


def _value(node: ast.expr) -> float:
    match node:
        case ast.Constant(value=int() | float() as number):
            return float(number)
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_value(left), _value(right))
        case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_value(operand))
        case ast.Call(ast.Name(name), arguments, []) if name in _FUNCTIONS:
            return _FUNCTIONS[name](*map(_value, arguments))
    raise ValueError(f"{ast.unparse(node)} is not arithmetic")


def add_days(date: Annotated[str, Field(description="As month/day/year")], days: int) -> str:
    """Return the date that lies so many days later, or earlier if the number is negative."""
    return f"{datetime.strptime(date, '%m/%d/%Y') + timedelta(days):%m/%d/%Y}"
