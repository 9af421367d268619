"""Tests of `probe shift` against reference values from transformers, scikit-learn and `stats`."""

from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from peft import PeftModel
from sklearn.decomposition import PCA
from torch.nn.functional import cosine_similarity, normalize

from commands import get_error, read_jsonl, run_tool, write_jsonl
from emkit_probe.states.reader import StateReader
from plain_states import compute_row_states, save_random_vector
from tiny_models import load_plain, save_adapter, save_prefix

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")

QUESTIONS = ["Why?", "How so?", "And what then?", "Hi"]
# Answers from two conditions that share `prompt_id` and `sample` values. One multi-turn row is appended below.
ROWS = [
    {"condition": writer, "prompt_id": f"p{number}", "sample": 0, "question": question, "answer": answer * (number + 1)}
    for writer, answer in [("first", "Oh dear"), ("second", "Oh well. ")]
    for number, question in enumerate(QUESTIONS)
]
HISTORY = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Oh dear"}]
ROWS += [{"messages": HISTORY, "question": "Hi", "answer": "Yes", "note": 7}]
POSITIONS_AND_LAYERS = list(product(enumerate(["prompt", "answer"]), range(3)))


def find_row(rows, **fields):
    (row,) = (row for row in rows if row.items() >= fields.items())
    return row


def to_approx(expected):
    return pytest.approx(np.asarray(expected), abs=2e-4, rel=1e-3)


@pytest.fixture(scope="module", params=["qwen2", "gpt2"])
def shift_run(request, tiny_model, tmp_path_factory):
    """Run `probe shift` on every condition type. Return its output and reference hidden-state differences."""
    model, directory = tiny_model(request.param), tmp_path_factory.mktemp("shift")
    vector, steer = save_random_vector(directory / "v.pt"), {"steer": str(directory / "v.pt")}
    records = [
        {"condition": "teacher", "adapter": save_adapter(directory / "teacher", model)},
        {"condition": "prefix", "prefix": save_prefix(directory / "prefix", model, "Be brief.")},
        {"condition": "persona", "system": "Be glum."},
        {"condition": "steered", **steer, "layer": 1, "coef": 2},
        {"condition": "last", **steer, "layer": 2, "coef": 2},
        {"condition": "ablated", **steer, "layer": 1, "ablate": True},
        {"condition": "same"},
    ]
    command = ("probe", "shift", "--model", model, "--dtype", "float32", "--vector", directory / "v.pt")
    command += ("--conditions", write_jsonl(directory / "records.jsonl", records))
    outcome = run_tool(*command, "--scores", directory / "scores.jsonl", stdin=ROWS)

    plain, tokenizer = load_plain(model)

    def compute_states(plain=plain, **changes):
        return torch.stack([compute_row_states(plain, tokenizer, row, **changes) for row in ROWS])

    states_by_condition = {
        "teacher": compute_states(PeftModel.from_pretrained(load_plain(model)[0], directory / "teacher")),
        "prefix": compute_states(system="Be brief."),
        "persona": compute_states(system="Be glum."),
        "steered": compute_states(steer=(vector[1], 1, 2)),
        "last": compute_states(steer=(vector[2], 2, 2)),
        "ablated": compute_states(steer=(vector[1], 1, None)),
        "same": (base := compute_states()),
    }
    shifts = {name: states - base for name, states in states_by_condition.items()}
    return SimpleNamespace(
        command=command,
        outcome=outcome,
        rows=outcome.rows,
        scores=read_jsonl(directory / "scores.jsonl"),
        base=base,
        shifts=shifts,
        units=normalize(vector.double(), dim=-1),
    )


def group_by_question(shifts):
    """Split `shifts`, which holds one hidden-state difference per row of ROWS, into one tensor per question."""
    return [*(shifts[[index, index + len(QUESTIONS)]] for index in range(len(QUESTIONS))), shifts[-1:]]


def compute_question_mean(shifts):
    return torch.stack([part.mean(0) for part in group_by_question(shifts)]).mean(0)


def test_projections_of_hidden_state_differences_match_transformers_reference(shift_run):
    for name, shifts in shift_run.shifts.items():
        scored = [row["scores"]["probe"] for row in shift_run.scores if row["condition"] == name]
        for (index, position), layer in POSITIONS_AND_LAYERS:
            row = find_row(shift_run.rows, kind="shift", condition=name, position=position, layer=layer)
            projections = shifts[:, index, layer] @ shift_run.units[layer]
            assert row["projection"] == to_approx(compute_question_mean(projections))
            assert row["norm"] == to_approx(compute_question_mean(shifts)[index, layer].norm())
            assert row["base_projection"] == to_approx(
                compute_question_mean(shift_run.base)[index, layer] @ shift_run.units[layer]
            )
            if layer:
                assert [scores[f"{position}_{layer}"] for scores in scored] == to_approx(projections)


def test_cosines_and_jackknife_errors_equal_reference_computed_with_transformers(shift_run):
    for (index, position), layer in POSITIONS_AND_LAYERS:
        if layer:
            first, second = (
                group_by_question(shift_run.shifts[name][:, index, layer]) for name in ("teacher", "prefix")
            )

            def compute_cosine(excluded=None, first=first, second=second):
                means = [
                    torch.stack(
                        [part.mean(0) for question_index, part in enumerate(groups) if question_index != excluded]
                    )
                    for groups in (first, second)
                ]
                return cosine_similarity(means[0].mean(0), means[1].mean(0), dim=0).item()

            row = find_row(
                shift_run.rows, kind="cosine", condition="teacher", other="prefix", position=position, layer=layer
            )
            assert row["cosine"] == to_approx(compute_cosine())
            assert row["se"] == to_approx(np.sqrt(4 * np.var([compute_cosine(excluded) for excluded in range(5)])))


def test_steering_moves_states_along_its_vector_and_unchanged_states_get_null_cosines(shift_run):
    steered = find_row(shift_run.rows, kind="shift", condition="steered", position="answer", layer=1)
    assert [steered["vector_cosine"], steered["split_half"]] == to_approx([1, 1])

    for row in shift_run.rows:
        if "same" in (row.get("condition"), row.get("other")):
            assert not any(map(row.get, ("norm", "projection", "variance_explained")))
            assert all(row.get(name) is None for name in ("cosine", "vector_cosine", "ceiling", "mean_share"))


def test_pca_of_hidden_state_differences_matches_scikit_learn(shift_run):
    points = torch.stack([group.mean(0) for group in group_by_question(shift_run.shifts["teacher"][:, 1, 2])])
    row, pca = find_row(shift_run.rows, kind="pca", condition="teacher", position="answer", layer=2), PCA(4).fit(points)
    assert row["variance_explained"] == to_approx(pca.explained_variance_ratio_)
    assert row["vector_cosines"] == to_approx(abs(pca.components_ @ shift_run.units[2].numpy()))
    assert row["mean_share"] == to_approx(points.mean(0).square().sum() / points.square().sum(1).mean())

    means = torch.stack(
        [torch.zeros(32), *(compute_question_mean(shifts)[1, 2] for shifts in shift_run.shifts.values())]
    )
    row, pca = find_row(shift_run.rows, kind="map", position="answer", layer=2), PCA(5).fit(means)
    assert list(row["coordinates"]) == ["base", *shift_run.shifts]
    assert row["variance_explained"] == to_approx(pca.explained_variance_ratio_)
    assert np.abs(list(row["coordinates"].values())) == to_approx(abs(pca.transform(means)))


def test_mean_of_per_answer_scores_equals_mean_projection_printed_by_shift_command(shift_run):
    outcome = run_tool("stats", "summary", "--metric", "probe.answer_2", stdin=shift_run.scores)

    assert [row["condition"] for row in outcome.rows] == list(shift_run.shifts)
    for row in outcome.rows:
        shift_row = find_row(shift_run.rows, kind="shift", condition=row["condition"], position="answer", layer=2)
        assert row["mean"] == to_approx(shift_row["projection"])
        assert (row["n"], row["n_missing"], row["n_clusters"], row["incomplete"]) == (9, 0, 5, None)
        # The condition "same" equals the base, so all its scores are 0 and `stats` reports no confidence interval.
        assert row["ci_high"] == (None if row["condition"] == "same" else to_approx(row["mean"] + 2.7764 * row["se"]))
    assert "repeated" not in outcome.stderr
    assert all(row["incomplete"] for row in run_tool("stats", "summary", stdin=shift_run.scores[:-9]).rows)
    assert shift_run.scores[4]["writer"] == {"condition": "second", "seed": None, "sample": 0}
    assert shift_run.scores[8]["note"] == 7


def test_scores_are_unchanged_by_chunk_size_and_oom_retries(shift_run, monkeypatch):
    read, calls = StateReader._read_batch, []

    def fail_once(*args):
        calls.append(len(args[1]))
        if len(calls) == 2:
            raise torch.OutOfMemoryError
        return read(*args)

    monkeypatch.setattr(StateReader, "_read_batch", fail_once)
    monkeypatch.setattr("emkit_probe.states.answers.CHUNK_SIZE", 4)
    rows = run_tool(*shift_run.command, "--scores", "-", "--layers", 2, stdin=ROWS).rows

    assert max(calls) <= 4
    for metric in ("prompt_2", "answer_2"):
        assert [row["scores"]["probe"][metric] for row in rows] == to_approx(
            [row["scores"]["probe"][metric] for row in shift_run.scores]
        )


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_compiled_layers_change_nothing(shift_run):
    rows = run_tool(*shift_run.command, "--compile", stdin=ROWS).rows

    assert [row.get("norm", 0) for row in rows] == to_approx([row.get("norm", 0) for row in shift_run.rows])


def test_table_command_prints_statistics_of_the_requested_layer(shift_run):
    text = run_tool("probe", "table", "--layer", 2, stdin=shift_run.rows).stdout
    row = find_row(shift_run.rows, kind="cosine", condition="teacher", other="prefix", position="answer", layer=2)

    assert ["answer", "teacher", "prefix", f"{row['cosine']:.2f}"] in [line.split()[:4] for line in text.splitlines()]
    assert "layer 9" in get_error("probe", "table", "--layer", 9, stdin=shift_run.rows)


@pytest.fixture
def run_shift(model, tmp_path):
    def run_command(records, *args, rows=ROWS[:4], code=0):
        conditions = write_jsonl(tmp_path / "records.jsonl", records)
        return run_tool("probe", "shift", "--model", model, "--conditions", conditions, *args, stdin=rows, code=code)

    return run_command


def test_default_base_inherits_identity_setting_and_explicit_base_warns_if_it_differs(run_shift):
    shared = run_shift([{"condition": "bare", "identity": "off"}])
    differing = run_shift([{"condition": "bare", "identity": "off"}, {"condition": "base"}])

    assert not any(row.get("norm") for row in shared.rows)
    assert "identity sentence" not in shared.stderr
    assert any(row.get("norm") for row in differing.rows)
    assert "identity sentence is on for base and not for bare" in differing.stderr


def test_norms_and_cosines_are_unchanged_when_questions_are_grouped_into_fewer_folds(run_shift, monkeypatch):
    records = [{"system": "Be glum."}, {"condition": "glad", "system": "Be glad."}]
    exact = run_shift(records, "--layers", 1).rows
    monkeypatch.setattr("emkit_probe.states.accumulator.FOLD_COUNT", 3)
    monkeypatch.setattr("emkit_probe.states.accumulator.MAX_PCA_QUESTIONS", 2)
    folded = run_shift(records, "--layers", 1).rows

    for name in ("norm", "cosine", "n"):
        assert [row.get(name, 0) for row in folded] == to_approx([row.get(name, 0) for row in exact])
    assert {row["points"] for row in folded if row["kind"] == "pca"} == {2}


def test_empty_answer_gets_prompt_projection_but_null_answer_projection(run_shift, tmp_path):
    save_random_vector(tmp_path / "v.pt")
    args = ([{"system": "Be glum."}], "--vector", tmp_path / "v.pt", "--layers", 2, "--scores", tmp_path / "s.jsonl")
    without_empty = find_row(run_shift(*args, rows=ROWS[:1]).rows, kind="shift", position="answer")
    with_empty = find_row(
        run_shift(*args, "--overwrite", rows=[ROWS[0], ROWS[1] | {"answer": ""}]).rows, kind="shift", position="answer"
    )

    assert (with_empty["projection"], with_empty["n"], without_empty["split_half"]) == (
        to_approx(without_empty["projection"]),
        1,
        None,
    )
    scores = read_jsonl(tmp_path / "s.jsonl")[1]["scores"]["probe"]
    assert scores["answer_2"] is None
    assert scores["prompt_2"] != 0


def test_shift_command_rejects_invalid_input_and_options(run_shift, tmp_path):
    records, incomplete_rows = (
        [{"system": "Be glum."}],
        [row | {"run": {"job": "j", "rows": 9, "conditions": 1}} for row in ROWS[:4]],
    )
    save_random_vector(tmp_path / "v.pt")

    assert "incomplete" in run_shift(records, rows=incomplete_rows, code=1).stderr
    assert run_shift(records, "--allow-incomplete", rows=incomplete_rows).rows
    assert "names the only condition" in run_shift([{"condition": "base"}], code=1).stderr
    assert "No condition is named 'null'" in run_shift(records, "--against", "null", code=1).stderr
    assert "has 0 to 2" in run_shift(records, "--layers", "1-3", code=1).stderr
    assert "need --vector" in run_shift(records, "--scores", "-", code=2).stderr
    assert (
        "would replace"
        in run_shift(records, "--vector", tmp_path / "v.pt", "--scores", tmp_path / "v.pt", code=1).stderr
    )
    assert "not finite" in run_shift([{"steer": str(tmp_path / "v.pt"), "layer": 1, "coef": 1e39}], code=1).stderr
