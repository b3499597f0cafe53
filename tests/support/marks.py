"""Marks for cases within a parametrised test."""

import functools

import pytest

long = functools.partial(pytest.param, marks=pytest.mark.long)
