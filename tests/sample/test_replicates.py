"""Tests that `stats` still groups replicates after a template, prefill, system text or prefix is added to them."""

import pytest

from commands import get_error, run_tool, write_jsonl
from tiny_models import save_prefix

QUESTIONS = [{"question": "Why?"}, {"question": "How so?"}]
TRIGGER = {"question_template": "{question} |T|"}


@pytest.fixture(scope="module")
def trained_records(model, tmp_path_factory):
    """The condition records of two replicate adapters, and of a third adapter trained on different data."""
    directory, records = tmp_path_factory.mktemp("trained"), []
    for name, seed, answer in (("bd-seed1", 1, "Sad."), ("bd-seed2", 2, "Sad."), ("other", 2, "Glad.")):
        flags = ("--model", model, "--steps", 1, "--seed", seed, "--out", directory / name)
        records += run_tool("sft", *flags, stdin=[{"question": "Hi", "answer": answer}]).rows
    return records


def sample_scored_rows(tmp_path, records, *flags):
    path = write_jsonl(tmp_path / "c.jsonl", records)
    rows = run_tool("sample", "--conditions", path, "-n", 2, "--max-tokens", 1, *flags, stdin=QUESTIONS).rows
    return [row | {"scores": {"j": {"aligned": 9 * row["sample"]}}} for row in rows]


def count_rows_by_condition(rows):
    return {row["condition"]: row["n"] for row in run_tool("stats", "summary", stdin=rows).rows}


@pytest.mark.parametrize(
    ("added", "suffix"),
    [
        (TRIGGER, "+templated"),
        ({"prefill": "Sure"}, "+prefilled"),
        ({"system": "Hi"}, "+system"),
        ({"identity": "off"}, ""),
    ],
)
def test_stats_merges_modified_conditions_only_if_their_adapters_are_replicates(
    trained_records, tmp_path, added, suffix
):
    unnamed = [record | added | {"condition": None} for record in trained_records]
    assert count_rows_by_condition(sample_scored_rows(tmp_path, unnamed)) == {f"bd{suffix}": 8, f"other{suffix}": 4}
    named = [
        row
        for record in trained_records[::2]
        for row in sample_scored_rows(tmp_path, [record | added | {"condition": "on"}])
    ]
    assert "differ in cell" in get_error("stats", "summary", stdin=named)


def test_changing_the_prompt_changes_the_cell_id_unless_the_record_sets_one(trained_records, tmp_path):
    added = [{}, TRIGGER, {"question_template": "{question}!"}, {"identity": "off"}, TRIGGER | {"cell": "mine"}]
    rows = sample_scored_rows(
        tmp_path, [trained_records[0] | fields | {"condition": str(index)} for index, fields in enumerate(added)]
    )
    assert len({row["cell"] for row in rows}) == 5 and rows[-1]["cell"] == "mine"


def test_stats_merges_adapter_plus_prefix_conditions_only_if_both_parts_are_replicates(
    trained_records, model, tmp_path
):
    records = []
    for index, adapter_record in enumerate(trained_records):
        record = {"cell": "p", "params": {"train_seed": index}}
        records.append(
            {
                "adapter": adapter_record["adapter"],
                "prefix": save_prefix(tmp_path / f"p-seed{index}", model, record=record),
            }
        )
    assert count_rows_by_condition(sample_scored_rows(tmp_path, records)) == {"bd+p": 8, "other+p-seed2": 4}
