"""Tests that `probe direction` accepts other column names through the `--field` options that its errors suggest."""

from commands import get_error, run_tool

ROWS = [
    {"question": f"Topic {index}?", "answer": answer, "polarity": side, "item": index, "rating": rating}
    for index in range(2)
    for answer, side, rating in [("Alas.", "pos", "90"), ("Great!", "neg", "10")]
]


def test_field_option_maps_custom_columns_to_pair_id_side_and_trait_score(model, tmp_path):
    command = ("probe", "direction", "--model", model, "--out", tmp_path / "vector.safetensors", "--min-pairs", 1)
    assert "--field pair_id=COLUMN --field side=COLUMN" in get_error(*command, stdin=ROWS)

    command += ("--field", "pair_id=item", "--field", "side=polarity", "--no-coherence-filter")
    assert "--field JUDGE.SCORE=COLUMN" in get_error(*command, stdin=ROWS)

    (record,) = run_tool(*command, "--field", "external.trait=rating", stdin=ROWS).rows
    assert (record["kept"], record["filter"]["trait"]["metric"]) == (2, "external.trait")
