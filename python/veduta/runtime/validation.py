"""Argument validation. Each `ValueError` names the argument, its value and the accepted values."""

from collections.abc import Collection
from math import isfinite
from numbers import Integral, Real
from typing import Any

_MAX_INT32 = 2**31 - 1


def validate_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} is {value!r}; use one of {', '.join(choices)}")


def validate_integer(name: str, value: object, minimum: int = 1, maximum: int = _MAX_INT32) -> None:
    if not isinstance(value, Integral) or not minimum <= int(value) <= maximum:
        is_unbounded = maximum == _MAX_INT32
        limits = f"of at least {minimum}" if is_unbounded else f"from {minimum} to {maximum}"
        raise ValueError(f"{name} is {value!r}; use an integer {limits}")


def validate_integers(name: str, values: Any, length: int) -> None:
    """Require `values` to be a sequence of `length` positive integers."""
    if not hasattr(values, "__len__") or len(values) != length:
        raise ValueError(f"{name} is {values!r}; use {length} positive integers")
    for value in values:
        validate_integer(f"an element of {name}", value)


def validate_positive(name: str, value: object, allow_zero: bool = False) -> None:
    is_valid = (
        isinstance(value, Real)
        and isfinite(value)
        and (float(value) > 0 or (allow_zero and value == 0))
    )
    if not is_valid:
        raise ValueError(f"{name} is {value!r}; use a positive number")


def validate_number(name: str, value: object, minimum: float, maximum: float) -> None:
    if not isinstance(value, Real) or not minimum <= float(value) <= maximum:
        raise ValueError(f"{name} is {value!r}; use a number from {minimum:,} to {maximum:,}")


def unwrap_estimator(model: Any) -> Any:
    """Return the `model_` of a fitted estimator, or `model` itself if it is not an estimator."""
    if not hasattr(model, "fit"):
        return model
    if not hasattr(model, "model_"):
        raise ValueError(f"this {type(model).__name__} is not fitted yet: call fit first")
    return model.model_
