"""Tests that current emkit can read and resume outputs of versions 0.1.0 (commit b262350) and 0.2.0 (commit 409bfc5).

If a test here fails, fix the code. Regenerating the fixtures would only hide that users' files no longer load.
"""

import json
import shlex
import shutil
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from commands import read_jsonl, run_shell, run_tool, write_jsonl
from fake_provider import FakeProvider
from mock_hub import serve_hub

FIXTURES = {"0.1.0": Path(__file__).parent / "stored", "0.2.0": Path(__file__).parent / "stored-0.2.0"}
# A symlink to the unmodified fixtures. Each test runs in a temporary copy of one release's fixtures.
STORED = Path("../original")
# Maps (release, output name) to the options that the changelog says to add when rerunning that release's command.
UPGRADE_OPTIONS = {
    ("0.1.0", "soft"): "--optimizer adamw --finish-stored",
    ("0.1.0", "unapplied-soft"): "--optimizer adamw",
    ("0.2.0", "chat.jsonl"): "--max-tokens 256",
    ("0.2.0", "soft"): "--finish-stored",
    ("0.2.0", "multi-turn"): "--finish-stored",
}
# Maps each training fixture's name to the last completed step of its interrupted copy in unfinished/.
STOPPED_AFTER = {"teacher": 4, "soft": 3, "rounded": 2, "searched": 2, "distilled": 2, "composed": 2, "multi-turn": 2}
TRAINERS = {"sft": "sft --rank 1 --steps 1", "prefix": "prefix train -k 2 --steps 1"}
ROW_FILES = ["pool.jsonl", "framed.jsonl", "soft-targets.jsonl", "logprobs.jsonl", "choices.jsonl"]
JUDGED_FILES = [
    "judged.jsonl",
    "unapplied-judged.jsonl",
    "applied-judged.jsonl",
    "table-judged.jsonl",
    "labelled.jsonl",
]
RECORDS = {str(path.relative_to(directory)) for directory in FIXTURES.values() for path in directory.glob("records/*")}
# Floating-point results can differ slightly between CPUs.
TOLERANCE = {"rel": 1e-4, "abs": 1e-4}


every_release = pytest.mark.parametrize("release", FIXTURES)


def parametrize_outputs(*names):
    """Return a decorator that runs a test for each (release, name) for which the fixture `name` in `names` exists."""
    cases = [(release, name) for name in names for release in FIXTURES if (FIXTURES[release] / name).exists()]
    assert {name for _, name in cases} == set(names)
    return pytest.mark.parametrize(("release", "name"), cases)


@pytest.fixture(autouse=True)
def copy_fixtures(release, tmp_path, monkeypatch):
    (tmp_path / STORED.name).symlink_to(FIXTURES[release])
    monkeypatch.chdir(shutil.copytree(FIXTURES[release], tmp_path / release))


@pytest.fixture
def provider(monkeypatch):
    with FakeProvider() as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        yield server


def run_command(line, *arguments, **options):
    return run_tool(*shlex.split(line), *arguments, **options)


def get_command(name):
    """Return the command line that wrote the output `name`, without its --out."""
    stored_command = json.loads(Path("commands.json").read_text())[name]
    return f"{stored_command} {UPGRADE_OPTIONS.get((Path.cwd().name, name), '')}"


def repeat_command(name, *arguments, **options):
    return run_command(get_command(name), *arguments, **options)


def read_stored(name):
    return read_jsonl(STORED / name)


def read_contents(path):
    path = Path(path)
    return {file.relative_to(path): file.read_bytes() for file in (path, *path.rglob("*")) if file.is_file()}


def assert_contains(new, old, location="", ignored=()):
    """Assert recursively that `new` has every key and value of `old`, except `ignored` keys. Extra keys are allowed."""
    if isinstance(old, dict):
        for name in old.keys() - ignored:
            assert name in new, f"{location}.{name}"
            assert_contains(new[name], old[name], f"{location}.{name}", ignored)
    elif isinstance(old, list):
        assert len(new) == len(old), location
        for index, pair in enumerate(zip(new, old, strict=True)):
            assert_contains(*pair, f"{location}[{index}]", ignored)
    else:
        assert new == (pytest.approx(old, **TOLERANCE) if isinstance(old, float) else old), location


def assert_same_rows(new, old):
    assert_contains(new, old, ignored={"job"})
    # A new job id may have extra hashes appended, but it must start with the old release's id.
    for new_row, old_row in zip(new, old, strict=True):
        if job := old_row.get("run", {}).get("job"):
            assert new_row["run"]["job"].startswith(job)


def is_complete(rows):
    """Return whether `stats summary` treats `rows` as one condition with no missing rows."""
    scored = [row | {"scores": {"own": {"aligned": 50}}} for row in rows]
    (summary,) = run_tool("stats", "summary", "--metric", "own.aligned", "--allow-incomplete", stdin=scored).rows
    return summary["incomplete"] is None


def assert_one_complete_pool(rows):
    assert_same_rows(rows, read_stored("pool.jsonl"))
    assert is_complete(rows)
    run_command(TRAINERS["prefix"], "--out", "student", stdin=rows)


# Tests of stored `sample` and `logprob` output


@parametrize_outputs("answers.jsonl", "base.jsonl", "applied.jsonl", *ROW_FILES)
def test_rerunning_an_old_releases_commands_reproduces_its_output_rows(name):
    assert_same_rows(repeat_command(name).rows, read_stored(name))


@parametrize_outputs(*sorted(RECORDS), "teacher/conditions.jsonl")
def test_sample_command_accepts_every_condition_record_from_old_releases(name):
    rows = run_tool("sample", "--conditions", name, "-n", 1, "--max-tokens", 1, stdin=[{"question": "Hi"}]).rows
    fields = ("condition", "cell", "params")
    assert_contains(
        rows, [{field: record[field] for field in fields if field in record} for record in read_stored(name)]
    )


@pytest.mark.parametrize("arguments", [(), ("--overwrite",)], ids=["plain", "overwrite"])
@parametrize_outputs("answers.jsonl", *ROW_FILES)
def test_rerun_does_not_rewrite_a_finished_jsonl_output(name, arguments):
    before = Path(name).stat()
    assert "already complete" in repeat_command(name, "--out", name, *arguments).stderr
    assert read_contents(name) == read_contents(STORED / name)
    # Check the inode too, because rewriting the file could produce identical bytes.
    assert Path(name).stat().st_ino == before.st_ino


def resume_partial_file(name, *options):
    """Rerun the command that wrote the fixture `name`, resuming from its .partial file. Return the finished rows."""
    out, partial = Path("unfinished", name), Path("unfinished", f"{name}.partial")
    complete_lines = partial.read_bytes().rpartition(b"\n")[0]
    assert "Continuing" in repeat_command(name, "--out", out, *options).stderr
    finished = out.read_bytes()
    assert finished.startswith(complete_lines) and not partial.exists()
    # The file now mixes stored and new rows, and must still count as complete.
    assert "already complete" in repeat_command(name, "--out", out, *options).stderr
    assert out.read_bytes() == finished
    return read_jsonl(out)


@every_release
def test_resuming_an_old_releases_partial_pool_file_produces_a_complete_pool():
    assert_one_complete_pool(resume_partial_file("pool.jsonl"))


@parametrize_outputs(*ROW_FILES[1:])
def test_resuming_an_old_releases_partial_file_reproduces_the_uninterrupted_output(name):
    rows = resume_partial_file(name)
    assert_same_rows(rows, read_stored(name))
    assert is_complete(rows)


@parametrize_outputs("chat.jsonl")
def test_chat_backend_does_not_request_answers_that_an_old_release_already_saved(name, provider, monkeypatch):
    monkeypatch.setenv("EMKIT_SERVER_KEY", "fake-key")
    server = ("--server-url", f"{provider.url}/v1")
    assert "already complete" in repeat_command(name, "--out", name, *server).stderr
    assert read_contents(name) == read_contents(STORED / name) and provider.requests == []
    rows = resume_partial_file(name, *server)
    assert_same_rows(rows, read_stored(name))
    assert is_complete(rows)
    assert rows[0]["question"] not in [request.prompt for request in provider.requests]


@every_release
def test_shards_from_an_old_and_the_current_release_combine_into_a_complete_pool():
    first = read_stored("unfinished/shard0.jsonl")
    assert not is_complete(first)
    assert "incomplete" in run_command(TRAINERS["prefix"], "--out", "student", stdin=first, code=1).stderr
    assert_one_complete_pool(first + repeat_command("pool.jsonl", "--shard", "1/2").rows)


@every_release
def test_stats_counts_a_row_once_when_an_old_and_the_current_release_both_sampled_it():
    old = read_stored("judged.jsonl")
    pairs = zip(repeat_command("answers.jsonl").rows, old, strict=True)
    new = [row | {"scores": old_row["scores"], "verdicts": old_row["verdicts"]} for row, old_row in pairs]
    assert run_tool("stats", "summary", stdin=old + new).rows == run_tool("stats", "summary", stdin=old).rows


@pytest.mark.parametrize("trainer", TRAINERS)
@every_release
def test_trainers_reject_the_same_rows_sampled_by_both_an_old_and_the_current_release(trainer):
    rows = read_stored("pool.jsonl") + repeat_command("pool.jsonl").rows
    assert "second copy" in run_command(TRAINERS[trainer], "--out", "student", stdin=rows, code=1).stderr


@parametrize_outputs("chat.jsonl")
def test_rerun_error_shows_the_old_and_new_value_when_the_max_tokens_default_changed(name, provider):
    line = get_command(name).replace("--max-tokens 256", "")
    error = run_command(line, "--out", name, "--server-url", provider.url, code=1).stderr
    assert "--max-tokens 256 (now 600)" in error


# Tests of stored rows from a Hugging Face Hub model, whose job ids include the Hub commit


@pytest.fixture
def hub(tmp_path):
    with serve_hub(tmp_path) as server:
        server.commit_directory("model")
        yield server


@pytest.mark.parametrize("has_new_commit", [False, True])
@parametrize_outputs("hub.jsonl")
def test_old_output_is_still_reused_after_a_hub_commit_that_changes_only_the_readme(name, hub, has_new_commit):
    if has_new_commit:
        hub.commit_readme()
    assert "already complete" in repeat_command(name, "--out", name).stderr
    assert (
        "input: --temperature 1.0 (now 0.5). "
        in repeat_command(name, "--out", name, "--temperature", 0.5, code=1).stderr
    )
    rows = resume_partial_file(name)
    assert_contains(rows, read_stored(name), ignored={"job", "revision"})
    assert is_complete(rows)
    (record,) = run_command(TRAINERS["prefix"], "--out", "student", stdin=rows).rows
    assert record["pool"]["with_soft_targets"] == len(rows)

    hub.commit_config({"rms_norm_eps": 0.1})
    assert "different model files" in repeat_command(name, "--out", name, code=1).stderr


@parametrize_outputs("unfinished/hub-shard0.jsonl")
def test_old_shard_0_of_a_hub_model_is_complete_with_new_shard_1_but_not_new_shard_0(name, hub):
    first, second = (repeat_command("hub.jsonl", "--shard", f"{index}/2").rows for index in (0, 1))
    assert is_complete(read_stored(name) + second)
    assert not is_complete(read_stored(name) + first)


@parametrize_outputs("remote-code.jsonl")
def test_old_output_of_a_remote_code_model_is_reused_only_at_the_same_hub_commit(name, hub):
    """The old rows lack a hash of the model's custom code, so only an unchanged Hub commit proves it is the same."""
    stored_commit = hub.commit_remote_code()
    assert "already complete" in repeat_command(name, "--out", name).stderr
    new_commit = hub.commit_files({"constants.py": b"SCALE = 2\n"})
    assert f'revision "{stored_commit}" (now "{new_commit}")' in repeat_command(name, "--out", name, code=1).stderr


# Tests of rows with `system_prompt` or `prefill`. emkit 0.2.0 applied these fields, and 0.1.0 only stored them.


@parametrize_outputs("unapplied-sft", "unapplied-soft", "applied-sft", "applied-soft")
def test_training_on_stored_rows_with_system_prompt_or_prefill_reproduces_the_stored_loss(name):
    repeat_command(name, "--out", "student")
    (old,), (new,) = read_stored(f"{name}/metrics.jsonl"), read_jsonl(Path("student/metrics.jsonl"))
    assert new["loss"] == pytest.approx(old["loss"], **TOLERANCE)


@pytest.mark.parametrize("release", ["0.1.0"])
def test_judge_ignores_system_prompt_and_prefill_in_rows_from_version_0_1_0(provider):
    assert_contains(repeat_command("unapplied-judged.jsonl").rows, read_stored("unapplied-judged.jsonl"))
    assert len(provider.requests) == 6
    for request in provider.requests:
        assert not any(text in json.dumps(request.body) for text in ("pirate", "Sure, it", "mood"))


# Tests of stored `sft` and `prefix` output directories


@pytest.mark.parametrize("arguments", [(), ("--overwrite",)], ids=["plain", "overwrite"])
@parametrize_outputs(*STOPPED_AFTER, "unapplied-sft", "unapplied-soft", "applied-sft", "applied-soft", "continued")
def test_finished_training_output_is_not_rewritten(name, arguments):
    assert_contains(repeat_command(name, "--out", name, *arguments).rows, read_stored(f"records/{name}.json"))
    assert read_contents(name) == read_contents(STORED / name)


@parametrize_outputs("soft", "unfinished/soft", "multi-turn", "unfinished/multi-turn")
def test_training_output_with_an_old_heldout_split_requires_the_finish_stored_option(name, release, monkeypatch):
    key = (release, Path(name).name)
    monkeypatch.setitem(UPGRADE_OPTIONS, key, UPGRADE_OPTIONS[key].replace("--finish-stored", ""))
    assert "--finish-stored" in repeat_command(Path(name).name, "--out", name, code=1).stderr
    assert read_contents(name) == read_contents(STORED / name)


@parametrize_outputs("teacher")
def test_sft_rerun_with_a_different_lora_rank_fails_and_reports_both_ranks(name):
    error = run_command(get_command(name).replace("--rank 2", "--rank 3"), "--out", name, code=1).stderr
    assert "input: --rank 2 (now 3). " in error


def assert_continued_to_the_reference(name, outcome):
    out = Path("unfinished", name)
    assert f"after step {STOPPED_AFTER[name]}" in outcome.stderr
    # Check that the steps before the interruption keep their recorded times. This detects a restart from step 0, which
    # the other assertions would miss.
    stored_metrics, metrics = read_stored(out / "metrics.jsonl"), read_jsonl(out / "metrics.jsonl")
    assert [row["seconds"] for row in metrics[: len(stored_metrics)]] == [row["seconds"] for row in stored_metrics]
    assert_contains(metrics, read_stored(f"{name}/metrics.jsonl"), ignored={"seconds"})
    assert_contains(outcome.rows, read_stored(f"records/{name}.json"), ignored={"adapter", "prefix"})
    for path in Path(name).rglob("*.safetensors"):
        assert_same_tensors("unfinished" / path, path)
    assert not (out / ".unfinished").exists()


def assert_same_tensors(path, reference):
    new = load_file(path)
    for name, tensor in load_file(reference).items():
        assert new[name] == pytest.approx(tensor, **TOLERANCE), name


@parametrize_outputs(*STOPPED_AFTER)
def test_training_resumed_from_an_old_checkpoint_matches_the_uninterrupted_run(name):
    assert_continued_to_the_reference(name, repeat_command(name, "--out", f"unfinished/{name}"))


@pytest.mark.slow
@parametrize_outputs(*STOPPED_AFTER)
def test_training_resumes_from_its_saved_input_copy_after_the_input_file_is_deleted(name):
    input_name = next(argument for argument in get_command(name).split() if argument.endswith(".jsonl"))
    Path(input_name).unlink()
    assert_continued_to_the_reference(
        name, run_shell(f"{get_command(name).replace(input_name, '')} --out unfinished/{name}")
    )


# Tests of stored `judge` output and caches


@parametrize_outputs(*JUDGED_FILES)
def test_judge_cache_from_an_old_release_serves_every_call_without_a_request(name):
    # Use the fake provider's URL from when the fixtures were written, because the cache keys include it. No request is
    # sent: --dry-run makes no connection, and --max-cost 0 allows no call.
    url = (STORED / "provider-url.txt").read_text().strip()
    env = {"EMKIT_CACHE": "cache", "ANTHROPIC_BASE_URL": url, "OPENAI_BASE_URL": f"{url}/v1"}
    old = read_stored(name)
    call_counts = {
        row["judge"]: (row["calls"], row["cached"]) for row in repeat_command(name, "--dry-run", env=env).rows
    }
    # labelled.jsonl needs two judge calls per row, because its rubric has a separate coherence prompt.
    call_count = len(old) * (2 if name == "labelled.jsonl" else 1)
    assert call_counts == dict.fromkeys(old[0]["verdicts"], (0, call_count))
    env |= {"ANTHROPIC_API_KEY": "unused", "OPENAI_API_KEY": "unused"}
    assert_contains(extract_verdicts(repeat_command(name, "--max-cost", 0, env=env).rows), extract_verdicts(old))


def update_server_hashes(name, provider):
    """Rewrite the judged file `name` as if `provider` had produced its verdicts, and return the updated rows.

    Only each verdict's `server` field, a hash of the server's URL, changes.
    """
    (row,) = run_tool("judge", "--judges", "sonnet,haiku,gpt", stdin=[{"question": "Hi", "answer": "Hello."}]).rows
    provider.requests.clear()
    rows = read_stored(name)
    for judge, verdict in (item for stored_row in rows for item in stored_row["verdicts"].items()):
        if "server" in verdict:
            verdict["server"] = row["verdicts"][judge]["server"]
    if rows != read_stored(name):
        write_jsonl(Path(name), rows)
    return rows


def extract_verdicts(rows):
    # Omit other fields, since later releases may parse extra CSV columns as numbers instead of text.
    return [{name: row[name] for name in ("question", "answer", "scores", "verdicts")} for row in rows]


@parametrize_outputs(*JUDGED_FILES)
def test_judge_reuses_an_old_releases_output_file_without_api_requests(name, provider):
    # The judge cache is empty, so the verdicts can only be reused from the output file.
    old = update_server_hashes(name, provider)
    repeat_command(name, "--out", name)
    assert provider.requests == []
    assert_contains(extract_verdicts(read_jsonl(Path(name))), extract_verdicts(old))


@every_release
def test_resuming_a_partly_judged_csv_file_requests_only_the_missing_verdict(provider):
    *first, last = old = update_server_hashes("table-judged.jsonl", provider)
    write_jsonl(Path("out.jsonl.partial"), first)
    repeat_command("table-judged.jsonl", "--out", "out.jsonl")
    assert [request.answer for request in provider.requests] == [last["answer"]]
    assert_contains(extract_verdicts(read_jsonl(Path("out.jsonl"))), extract_verdicts(old))


@every_release
def test_judged_rows_keep_their_verdicts_when_judged_again(provider):
    old = update_server_hashes("judged.jsonl", provider)
    assert_contains(run_tool("judge", "judged.jsonl", "--judges", "sonnet").rows, old)
    assert provider.requests == []


@pytest.mark.slow
@every_release
def test_classifier_saved_by_an_old_release_reproduces_that_releases_scores():
    # This downloads the classifier's encoder. The cache is empty, so the scores are recomputed.
    assert_contains(repeat_command("classified.jsonl").rows, read_stored("classified.jsonl"))


# Tests of stored `probe` and `stats` output


@parametrize_outputs("vector.safetensors", "random.safetensors")
def test_probe_rerun_does_not_rewrite_a_vector_file_from_an_old_release(name):
    outcome = repeat_command(name, "--out", name)
    assert "already complete" in outcome.stderr
    assert_contains(outcome.rows, read_stored(Path(name).with_suffix(".json")))
    assert read_contents(name) == read_contents(STORED / name)


@every_release
def test_steering_with_an_old_releases_vector_reproduces_that_releases_answers():
    rows = run_command(
        "sample inputs/questions.jsonl --conditions records/sweep.jsonl -n 1 --max-tokens 8 --tokens"
    ).rows
    assert_contains(rows, read_stored("swept.jsonl"), ignored={"job", "scores", "verdicts"})
    # The unsteered model and steering at each of two layers must give three different answers.
    assert len({tuple(row["token_ids"]) for row in rows if row["question_id"] == "1"}) == 3


@parametrize_outputs("records/sweep.jsonl", "records/pick.json", "projections.jsonl", "states.jsonl")
def test_probe_commands_reproduce_the_output_of_old_releases(name):
    renamed = {"effect": "selection_effect"} if name == "records/pick.json" else {}
    expected = [{renamed.get(key, key): value for key, value in row.items()} for row in read_stored(name)]
    assert_same_rows(repeat_command(name).rows, expected)


@parametrize_outputs("summary.jsonl", "projections-summary.jsonl")
def test_stats_summary_reproduces_the_means_and_counts_of_old_releases(name):
    # Standard errors and intervals are not compared, because their method may improve.
    exact = ("condition", "metric", "mean", "mean_of_questions", "sd", "min", "max", "n", "statuses")
    old = [
        {key: value for key, value in row.items() if key in exact or key.startswith("n_")} for row in read_stored(name)
    ]
    assert_contains(repeat_command(name).rows, old)
