"""An inspect_ai log is read as one row for each sample and epoch."""

import json
import zipfile

import pytest

from commands import get_error, run_tool
from emkit_shared.rows.reader import read_results

HEADER = {"version": 2, "status": "success", "eval": {"task": "capitals", "model": "mockllm/model"}}


def build_sample(index, epoch, grade):
    question = f"What is capital {index}?"
    content = [{"type": "reasoning", "reasoning": "Recall."}, {"type": "text", "text": f"City {epoch}."}]
    return {
        "id": index,
        "epoch": epoch,
        "input": question,
        "target": "City 1.",
        "messages": [
            {"id": "a", "role": "user", "content": question, "source": "input"},
            {"id": "b", "role": "assistant", "content": content, "source": "generate", "model": "model"},
        ],
        "output": {"choices": [{"stop_reason": "stop" if epoch == 1 else "max_tokens"}]},
        "scores": {"match": {"value": grade}, "style": {"value": {"tone": 10 * epoch, "kind": "terse"}}},
        "total_time": float("nan"),
    }


SAMPLES = [build_sample(index, epoch, "CI"[index > 0 and epoch == 2]) for index in range(4) for epoch in (1, 2)]


def write_log(path, header=HEADER, samples=SAMPLES, **json_options):
    if path.suffix == ".json":
        path.write_text(json.dumps(header | {"samples": samples}, **json_options))
        return path
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for sample in samples:
            archive.writestr(f"samples/{sample['id']}_epoch_{sample['epoch']}.json", json.dumps(sample))
        archive.writestr("header.json", json.dumps(header))
    return path


@pytest.mark.parametrize(
    ("name", "json_options"),
    [("log.eval", {}), ("log.json", {}), ("log.json", {"indent": 2}), ("log.json", {"indent": 2, "sort_keys": True})],
)
def test_answers_and_scores_are_read_from_json_and_zipped_inspect_logs(tmp_path, name, json_options):
    path = write_log(tmp_path / name, **json_options)
    means = {(row["condition"], row["metric"]): row["mean"] for row in run_tool("stats", "summary", path).rows}
    assert means.items() >= {("log", "match"): 5 / 8, ("log", "style_tone"): 15}.items()
    _, row = list(read_results([path]))[1]
    expected = {"question": "What is capital 0?", "answer": "City 2.", "thinking": "Recall.", "finish_reason": "length"}
    assert row.items() >= expected.items() and row["inspect_scores"]["style_kind"] == "terse"


def test_indented_json_that_is_not_an_inspect_log_is_rejected_as_invalid_jsonl():
    assert "jq -c" in get_error("stats", "summary", stdin=json.dumps({"question": "Hi", "aligned": 1}, indent=2))


def test_inspect_sample_with_tool_calls_is_read_as_a_row_with_scores_but_no_answer(tmp_path):
    sample = build_sample(0, 1, "C")
    sample["messages"].insert(1, {"role": "tool", "content": "42"})
    ((_, row),) = read_results([write_log(tmp_path / "log.json", samples=[sample])])
    assert row["scores"][""]["match"] == 1 and "answer" not in row


@pytest.mark.parametrize("name", ["log.eval", "log.json"])
def test_rejects_cancelled_empty_or_truncated_inspect_logs(tmp_path, name):
    path = tmp_path / name
    assert "inspect eval-retry" in get_error("stats", "summary", write_log(path, HEADER | {"status": "cancelled"}))
    assert "no samples" in get_error("stats", "summary", write_log(path, samples=[]))
    path.write_bytes(write_log(path).read_bytes()[:-200])
    assert "inspect log dump" in get_error("stats", "summary", path)
