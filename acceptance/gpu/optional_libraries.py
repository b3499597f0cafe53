"""A pytest plugin that skips a test if it needs one of a few libraries that the host lacks."""

import importlib.util

import pytest

# They are too large to pack, and few tests use them.
_OPTIONAL = ("datasets", "peft", "pyarrow", "torchmetrics", "zstandard")


def _skip_if_missing(report, place):
    for name in _OPTIONAL:
        # The error may be a rank's, of which only the text comes back.
        is_wanted = report.failed and f"No module named '{name}'" in report.longreprtext
        if is_wanted and importlib.util.find_spec(name) is None:
            report.outcome = "skipped"
            report.longrepr = (str(place), 0, f"This host has no {name}.")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _skip_if_missing((yield), collector.path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _skip_if_missing((yield), item.path)
