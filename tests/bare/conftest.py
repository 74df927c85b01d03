"""These tests need only torch, transformers, peft and pytest, so that scripts/gpu-check can run them anywhere."""

import pytest


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped:  # a check of a GPU that checked nothing must not pass
        report.outcome = "failed"
    return report
