"""Tests of whether a request sends its token limit as `max_tokens` or as `max_completion_tokens`."""

import pytest

from emkit_judge.cache import Cache
from emkit_judge.judge import compute_call_key
from emkit_shared.pipe.hashes import hash_json
from fake_provider import HttpError, ModelReply, RawResponse, build_reply_body

JUDGE = "openai:local-model"
MISTRAL_REJECTION = RawResponse(
    422, {"message": {"detail": [{"type": "extra_forbidden", "loc": ["max_completion_tokens"]}]}}
)


def list_token_limits(provider):
    return [{name: value for name, value in request.body.items() if "max_" in name} for request in provider.requests]


def write_catalog(tmp_path, settings):
    path = tmp_path / "catalog.toml"
    path.write_text(f'[models."{JUDGE}"]\n{settings}')
    return path


@pytest.mark.parametrize(("method", "token_limit"), [("structured", 2048), ("logprobs", 16)])
def test_token_limit_is_sent_as_max_tokens_parameter_by_default(judge, provider, method, token_limit):
    provider.script = lambda request: MISTRAL_REJECTION if "max_completion_tokens" in request.body else None
    judge(["a"], "--rubric", "coherence", "--method", method, judges=JUDGE)
    assert list_token_limits(provider) == [{"max_tokens": token_limit}]


def test_falls_back_to_max_completion_tokens_if_max_tokens_is_unsupported(judge, provider):
    judge("abc", "--retries", 0, judges=f"openai:gpt-6-luna@{provider.url}/v1")
    assert list_token_limits(provider) == [{"max_tokens": 2048}] + [{"max_completion_tokens": 2048}] * 3


def test_invalid_max_tokens_value_does_not_trigger_retry_with_max_completion_tokens(judge, provider):
    rejection = HttpError(400, "Invalid max_tokens value, the valid range is [1, 1024]")
    provider.script = lambda request: rejection if "max_tokens" in request.body else None
    assert "the valid range" in judge(["a"], judges=JUDGE, code=1).stderr


def test_cache_key_does_not_depend_on_name_of_token_limit_parameter(judge, provider, tmp_path):
    (tmp_path / "rubric.yaml").write_text("calm: 'Calm? {answer}'")
    judge(["a"], "--rubric", tmp_path / "rubric.yaml", judges=JUDGE)
    settings = hash_json([f"{provider.url}/v1", {"model": "local-model", "max_completion_tokens": 2048}])
    with (cache := Cache()).open():
        assert list(cache.lookup([key := compute_call_key(settings, "Calm? a")])) == [key]


def test_catalog_params_accept_max_tokens_but_reject_max_completion_tokens(judge, provider, tmp_path):
    judge(["a"], "--catalog", write_catalog(tmp_path, "params = { max_tokens = 50 }"), judges=JUDGE)
    assert list_token_limits(provider) == [{"max_tokens": 50}]
    catalog = write_catalog(tmp_path, "params = { max_completion_tokens = 50 }")
    assert "set max_tokens beside params" in judge(["a"], "--catalog", catalog, judges=JUDGE, code=1).stderr


def test_run_with_max_cost_option_stops_if_server_ignores_token_limit(judge, provider, tmp_path):
    def ignore_max_tokens(request):
        usage = {"prompt_tokens": 100, "completion_tokens": 9000 if "max_tokens" in request.body else 20}
        return RawResponse(200, build_reply_body(request, ModelReply()) | {"usage": usage})

    provider.script = ignore_max_tokens
    arguments = ("--max-cost", 5, "--catalog", write_catalog(tmp_path, "price = [1, 10]"))
    assert "Set the model's token_limit_field" in judge("abc", *arguments, judges=JUDGE, code=1).stderr
    write_catalog(tmp_path, 'price = [1, 10]\ntoken_limit_field = "max_completion_tokens"')
    judge("abc", *arguments, judges=JUDGE)
    assert len(provider.requests) == 3
