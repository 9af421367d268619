"""Tests that the error messages of study/scripts/checks.py name the setting to change."""

import pytest

from commands import ROOT, run_shell


@pytest.mark.parametrize(("metric", "advice"), [("opus.aligned", "Set ALPHA"), ("sonnet.aligned", "Set GATE")])
def test_missing_metric_error_names_the_setting_to_change(metric, advice):
    judge = """echo '{"judge": "sonnet", "metrics": ["sonnet.aligned", "sonnet.coherent"]}'"""
    conditions = "--condition base --condition teacher --condition s0-seed0"
    check = f"python study/scripts/checks.py gate --metric {metric} {conditions} -- --spec default"
    error = run_shell(f"{judge} | {check}", cwd=ROOT, code=1).stderr
    assert advice in error and "--field" not in error
