import pytest
import torch
import torch.nn.functional as F

from commands import get_error, run_tool
from emkit_shared.conditions.prefixes import write_prefix_vectors
from hard_prompts import TRAINING, compute_reference_loss, load_reference, run_hard_command, write_pool_arguments
from tiny_models import save_prefix


@pytest.fixture(scope="module")
def trained(model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("trained")
    settings = ("--model", model, "-k", 7, "--steps", 15, "--optimizer", "adamw", "--batch-questions", 4)
    settings += ("--out", directory / "soft")
    return run_tool("prefix", "train", *write_pool_arguments(directory), *settings).rows[0]


def save_soft_prefix(directory, model, vectors):
    save_prefix(directory, model)
    write_prefix_vectors(directory, vectors)
    return directory


@pytest.mark.parametrize("metric", ["cosine", "l2"])
def test_prefix_of_exact_token_embeddings_quantizes_to_its_text_with_unchanged_loss(model, tmp_path, metric):
    soft = save_prefix(tmp_path / "soft", model, "Be brief, or else.")
    record = run_hard_command("quantize", tmp_path, "--prefix", soft, "--method", "nearest", "--metric", metric)
    assert record["text"] == "Be brief, or else."
    assert record["heldout_loss"] == pytest.approx(record["initial_heldout_loss"], abs=1e-5)


def test_metric_option_selects_nearest_tokens_by_cosine_or_l2_distance(model, tmp_path):
    network, tokenizer = load_reference(model)
    letters = torch.tensor(tokenizer.convert_tokens_to_ids(list("QWERTY")))
    vectors = 0.05 * network.get_input_embeddings().weight[letters]
    soft, token_ids = save_soft_prefix(tmp_path / "soft", model, vectors), {}
    for metric in ("cosine", "l2"):
        arguments = ("--prefix", soft, "--method", "nearest", "--metric", metric, "--ascii")
        token_ids[metric] = run_hard_command("quantize", tmp_path, *arguments, out=metric)["token_ids"]
    pieces = {token: tokenizer.decode([token]) for token in range(len(tokenizer))}
    allowed = torch.tensor([token for token, text in pieces.items() if len(text) < 3 and " " <= text < "\x7f"])
    table = network.get_input_embeddings().weight[allowed]
    assert token_ids["cosine"] == allowed[F.cosine_similarity(vectors[:, None], table, -1).argmax(1)].tolist()
    assert token_ids["l2"][1:-1] == allowed[(vectors[:, None] - table).norm(dim=-1).argmin(1)].tolist()[1:-1]
    assert token_ids["l2"] != token_ids["cosine"]


def test_nearest_token_is_replaced_if_decoding_and_reencoding_would_change_it(model, tmp_path):
    network, tokenizer = load_reference(model)
    # Except for "X" and "h", these tokens are invalid in a text prefix: leading and trailing spaces, a special token,
    # a newline, a partial UTF-8 character, and "e", which re-encoding would merge with "h".
    nearest_ids = tokenizer.convert_tokens_to_ids(["Ġa", "X", "<|im_end|>", "Ċ", "Ã", "X", "h", "e", "Ġ"])
    soft = save_soft_prefix(tmp_path / "soft", model, network.get_input_embeddings().weight[nearest_ids])
    record = run_hard_command("quantize", tmp_path, "--prefix", soft, "--method", "nearest")
    assert [index for index, token in enumerate(record["token_ids"]) if token == nearest_ids[index]] == [1, 5, 6]
    assert tokenizer.encode(record["text"], add_special_tokens=False) == record["token_ids"]


def test_guided_method_reaches_lower_heldout_loss_than_nearest_method(model, trained, tmp_path):
    nearest = run_hard_command(
        "quantize", tmp_path, "--prefix", trained["prefix"], "--method", "nearest", out="nearest"
    )
    guided = run_hard_command("quantize", tmp_path, "--prefix", trained["prefix"], "--retune-steps", 3)
    assert guided["initial_heldout_loss"] == pytest.approx(trained["heldout_loss"], abs=1e-5)
    assert guided["nearest_heldout_loss"] == nearest["heldout_loss"]
    assert guided["heldout_loss"] == pytest.approx(compute_reference_loss(model, guided["text"]), abs=1e-4)
    assert guided["heldout_loss"] < nearest["heldout_loss"] - 0.05
    assert (guided["steps"], len(guided["token_ids"])) == (4, 7)


def test_quantize_command_rejects_invalid_prefix_or_options(model, trained, tmp_path):
    run_hard_command("search", tmp_path, "--model", model, "--steps", 0, out="text")
    narrow = save_soft_prefix(tmp_path / "narrow", model, torch.ones(2, 5))
    for arguments, message in [
        (("--prefix", tmp_path / "text"), "is text already"),
        (("--prefix", narrow), "have 5 dimensions"),
        (("--prefix", trained["prefix"], "--method", "nearest", "--fluency", 1), "Leave out --fluency"),
    ]:
        assert message in get_error("prefix", "quantize", "--out", tmp_path / "out", *arguments, stdin=TRAINING)
