"""Tests that the benchmarks still run, since they patch emkit's internals. Models are tiny, and timings are ignored."""

import re

import pytest

from commands import ROOT, run_shell

pytestmark = pytest.mark.slow


def run_benchmark(arguments, **options):
    return run_shell(f"python -m benchmarks.{arguments}", cwd=ROOT, CUDA_VISIBLE_DEVICES="", **options)


def test_random_jobs_benchmark_prints_speedups_for_sample_sft_prefix_and_probe():
    stdout = run_benchmark("random_jobs 5 --models 1").stdout
    assert re.findall(r": (sample|sft|prefix|probe)\b", stdout) == ["sample", "sft", "prefix", "probe"]
    speedups = re.findall(r"([\d.]+)x as long", stdout)
    assert len(speedups) == 4
    assert f"at worst {min(speedups, key=float)}x" in stdout


def test_logprob_and_probe_baselines_compute_the_same_values_as_the_commands():
    stdout = run_benchmark("named_jobs 'qwen2.5-7b (logprob, --letters|probe, 500)'").stdout
    assert float(re.search(r"([\d.]+) nats from", stdout)[1]) < 0.001
    assert float(re.search(r"vector at least ([\d.]+)", stdout)[1]) > 0.999


def test_named_jobs_benchmark_rejects_an_unmatched_pattern_and_lists_the_valid_jobs():
    assert "qwen2.5-0.5b prefix" in run_benchmark("named_jobs olmo 'qwen2.5-0.5b sample'", code=2).stderr
