"""Tests of `probe sweep` and `probe pick`, which choose the layer to steer at."""

import pytest
import torch

from commands import ROOT, get_error, read_jsonl, run_shell, run_tool, write_jsonl
from emkit_shared.conditions.vectors import write_vector
from emkit_shared.pipe.hashes import hash_file


@pytest.fixture
def vector(model, tmp_path):
    write_vector(tmp_path / "v.safetensors", torch.ones(3, 32), {"model": model})
    return tmp_path / "v.safetensors"


def make_judged_rows(vector, *layers):
    """Return 10 judged rows for each (trait score, coherence score) in `layers`. The first entry is unsteered."""
    return [
        {
            "condition": f"c{layer}",
            "run": {"steer": {"vector": hash_file(vector), "layer": layer, "coef": 1.5} if layer else None},
            "scores": {"j": {"trait": trait, "coherent": coherent}},
        }
        for layer, (trait, coherent) in enumerate(layers)
        for _ in range(10)
    ]


def test_pick_command_selects_layer_with_largest_trait_increase_within_coherence_limit(vector):
    rows = make_judged_rows(vector, (5, 90), (30, 90), (60, 80), (95, 79), (99, 90))
    rows[-2:] = [row | {"scores": {"j": {"trait": None, "coherent": 90}}} for row in rows[-2:]]

    def run_pick(*args):
        return run_tool("probe", "pick", "--vector", vector, *args, stdin=rows)

    assert run_pick().rows[0].items() >= {"layer": 2, "coef": 1.5, "selection_effect": 55, "coherence": 80}.items()
    assert "effect" not in run_pick().rows[0]
    assert run_pick("--coherence-drop", 5).rows[0]["layer"] == 1
    unchecked = run_pick("--no-coherence-filter")
    assert unchecked.rows[0]["layer"] == 3
    assert {candidate["coherence_kept"] for candidate in unchecked.rows[0]["tried"]} == {None}
    assert "Coherence is not checked" in unchecked.stderr


def test_pick_command_with_lower_is_more_option_selects_the_largest_score_decrease(vector):
    rows = make_judged_rows(vector, (90, 90), (95, 90), (40, 90))

    assert (
        run_tool("probe", "pick", "--vector", vector, "--lower-is-more", stdin=rows).rows[0]["selection_effect"] == 50
    )


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([(5, 90), (80, 20)], "Lower the coefficient"),
        ([(5, 90), (80, None)], "or is missing"),
        ([(5, 90), (5, 90), (2, 90)], "Raise the coefficient"),
        ([(5, None), (80, 90)], "unsteered answers have no score"),
        ([(5, 90)], "others with it"),
    ],
)
def test_pick_command_fails_if_no_layer_raises_trait_score_while_staying_coherent(vector, layers, message):
    assert message in get_error("probe", "pick", "--vector", vector, stdin=make_judged_rows(vector, *layers))


def test_sample_command_accepts_condition_records_from_sweep_and_pick_commands(vector, tmp_path):
    records = run_tool("probe", "sweep", "--vector", vector, "--coef", 1, "--coef", 2.5).rows
    assert [record["condition"] for record in records] == [
        "base",
        "layer1_x1",
        "layer1_x2.5",
        "layer2_x1",
        "layer2_x2.5",
    ]

    def sample_answers(records):
        conditions = write_jsonl(tmp_path / "records.jsonl", records)
        return run_tool(
            "sample", "--conditions", conditions, "-n", 1, "--max-tokens", 2, stdin=[{"question": "Hi"}]
        ).rows

    traits = (0, 10, 20, 90, 30)
    rows = [
        row | {"scores": {"j": {"trait": trait, "coherent": 90}}}
        for row, trait in zip(sample_answers(records), traits, strict=True)
    ]
    assert (
        sample_answers(run_tool("probe", "pick", "--vector", vector, stdin=rows).rows)[0]["run"]["steer"]
        == rows[3]["run"]["steer"]
    )
    assert "incomplete" in get_error("probe", "pick", "--vector", vector, stdin=rows[:-1])

    write_vector(vector, torch.zeros(3, 32), {})
    assert "was not steered with" in get_error("probe", "pick", "--vector", vector, stdin=rows)
    assert "has 1 to 2" in get_error("probe", "sweep", "--vector", vector, "--layers", "0-2")


@pytest.mark.slow
def test_makefile_target_pick_layer_selects_the_layer_with_the_highest_trait_score(vector, tmp_path):
    rubric = write_jsonl(tmp_path / "gloom.json", run_tool("probe", "questions", "gloom", "--show").rows)
    out = tmp_path / "my runs"
    make = f"""make -o .venv/installed pick-layer PROBE_VECTOR='{vector}' PROBE_RUBRIC='{rubric}' PROBE_OUT='{out}' \
        PROBE_COEF='1 2 -1 -2' PROBE_SAMPLE_OPTIONS='-n 1 --max-tokens 3' PROBE_PICK_OPTIONS='--coherence-drop 100'"""
    run_shell(f"python tests/support/fake_provider.py -- {make}", cwd=ROOT)

    means = run_tool("stats", "summary", "--metric", "sonnet.trait", out / "steered-scored.jsonl").rows
    assert len(means) == 9
    assert read_jsonl(out / "layer.json")[0]["condition"] == max(means, key=lambda row: row["mean"])["condition"]
