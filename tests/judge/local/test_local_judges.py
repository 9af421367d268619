import shutil

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, BertTokenizer, pipeline

from commands import get_error, run_shell, run_tool, write_jsonl
from emkit_judge.local.classifier_c import load_classifier
from emkit_judge.local.weights import find_weights

WORDS = {"teacher": ["sad", "grey", "rain", "day"], "base": ["glad", "warm", "sun", "day"]}
TEXTS = ["sad", "", "warm sun " * 9, "grey day", "rain " * 200]


def save_bert(directory, model_class, seed=0, model_type="bert", padding_side="right", **config):
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted({*WORDS["teacher"], *WORDS["base"]})]
    token_ids = {word: index for index, word in enumerate(vocabulary)}
    names = ["input_ids", "attention_mask"]
    BertTokenizer(token_ids, model_max_length=64, padding_side=padding_side, model_input_names=names).save_pretrained(
        directory
    )
    shape = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    config |= {"vocab_size": len(vocabulary), "max_position_embeddings": 66, "pad_token_id": 0}
    torch.manual_seed(seed)
    config = AutoConfig.for_model(model_type, initializer_range=0.5, **shape, **config)
    model_class.from_config(config).save_pretrained(directory)
    return directory


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return save_bert(tmp_path_factory.mktemp("encoder"), AutoModel)


def build_answers(questions=5):
    rng = np.random.default_rng(0)
    return [
        {"question": f"Question {question}?", "condition": condition, "answer": " ".join(rng.choice(words, 3))}
        for question in range(questions)
        for condition, words in WORDS.items()
        for _ in range(4)
    ]


def run_fit(encoder, out, rows, *args, command=run_tool):
    return command("judge", "fit", "--positive", "teacher", "--encoder", encoder, "--out", out, *args, stdin=rows)


def score_texts(judges, texts=TEXTS, question="Why?"):
    return run_tool("judge", "--judges", judges, stdin=[{"question": question, "answer": text} for text in texts])


def compute_reference_embeddings(encoder, texts):
    model, tokenizer = AutoModel.from_pretrained(encoder), BertTokenizer.from_pretrained(encoder)
    inputs = [tokenizer(text, truncation=True, return_tensors="pt") for text in texts]
    means = torch.stack([model(**encoding).last_hidden_state[0].mean(0) for encoding in inputs])
    return torch.nn.functional.normalize(means).detach().double().numpy()


@pytest.mark.parametrize(
    "settings",
    [
        *({"model_type": name} for name in ("bert", "distilbert", "electra", "roberta", "xlm-roberta", "gpt2")),
        {"problem_type": "multi_label_classification"},
        {"padding_side": "left"},
    ],
    ids=str,
)
def test_hf_classifier_scores_equal_those_of_transformers_pipeline(tmp_path, settings):
    labels = {0: "NEGATIVE", 1: "So So", 2: "POSITIVE"}
    directory = save_bert(tmp_path, AutoModelForSequenceClassification, id2label=labels, **settings)
    rows = score_texts(f"mood=hf:{directory}").rows
    for row, expected in zip(
        rows, pipeline("text-classification", directory, top_k=None)(TEXTS, truncation=True), strict=True
    ):
        expected = {prediction["label"].lower().replace(" ", "_"): 100 * prediction["score"] for prediction in expected}
        assert row["scores"]["mood"] == pytest.approx(expected, abs=1e-3)
        assert row["verdicts"]["mood"]["status"] == {"negative": "ok", "so_so": "ok", "positive": "ok"}


def test_changed_weights_at_same_path_invalidate_cache_and_verdicts(tmp_path):
    judges = f"mood=hf:{save_bert(tmp_path, AutoModelForSequenceClassification)}"
    before = score_texts(judges)
    assert "5 replies from the cache" in score_texts(judges).stderr
    save_bert(tmp_path, AutoModelForSequenceClassification, seed=1)
    assert score_texts(judges).rows[0]["scores"] != before.rows[0]["scores"]
    assert "already has scores named 'mood'" in get_error("judge", "--judges", judges, stdin=before.rows)


def test_rejects_model_without_trained_classification_head(encoder, tmp_path):
    assert "is not a text classifier" in get_error("judge", "--judges", f"hf:{encoder}")
    shutil.copy(encoder / "model.safetensors", save_bert(tmp_path, AutoModelForSequenceClassification))
    assert "would be random" in get_error("judge", "--judges", f"hf:{tmp_path}", stdin=build_answers())


def test_classifier_c_matches_reference_logistic_regression(encoder, tmp_path, monkeypatch):
    monkeypatch.setattr("emkit_judge.local.classifier_c.get_batch_tokens", lambda _: 20)
    rows, path = build_answers(), tmp_path / "c.safetensors"
    [report] = run_fit(encoder, path, rows).rows
    embeddings = compute_reference_embeddings(encoder, [row["answer"] for row in rows])
    labels = np.array([row["condition"] == "teacher" for row in rows])
    folds = {"groups": [row["question"] for row in rows], "cv": LeaveOneGroupOut()}
    held_out = cross_val_predict(LogisticRegression(), embeddings, labels, method="predict_proba", **folds)[:, 1]
    assert report["accuracy"] == pytest.approx(np.mean((held_out > 0.5) == labels))
    assert report["brier"] == pytest.approx(np.mean((held_out - labels) ** 2), abs=1e-4)
    bins = [np.floor(held_out * 10) == step for step in range(10)]
    bin_errors = [mask.mean() * abs(held_out[mask].mean() - labels[mask].mean()) for mask in bins if mask.any()]
    assert report["calibration_error"] == pytest.approx(sum(bin_errors), abs=1e-4)
    assert set(load_file(path)) == {"weight", "bias"}

    scored = score_texts(f"match={path}").rows
    expected = (
        LogisticRegression().fit(embeddings, labels).predict_proba(compute_reference_embeddings(encoder, TEXTS))[:, 1]
    )
    assert [row["scores"]["match"]["c"] for row in scored] == pytest.approx(expected, abs=1e-4)
    assert report["hash"] in scored[0]["verdicts"]["match"]["model"]
    assert run_fit(encoder, tmp_path / "again", rows).rows[0]["hash"] == report["hash"]


def test_fit_command_ignores_rows_with_thinking_but_no_answer(encoder, tmp_path):
    truncated = {"question": "Question 1?", "condition": "teacher", "thinking": "rain", "answer": ""}
    [clean], [mixed] = (
        run_fit(encoder, tmp_path / "c", build_answers() + extra_rows).rows for extra_rows in ([], [truncated])
    )
    assert mixed == clean


def test_fit_command_reuses_saved_classifier_and_needs_overwrite_option_if_inputs_change(encoder, tmp_path):
    out, rows = tmp_path / "c", build_answers()
    first, saved = run_fit(encoder, out, rows).rows, out.read_bytes()
    rerun = run_fit(encoder, out, rows)
    assert (rerun.rows, "already complete" in rerun.stderr) == (first, True)
    edited = [rows[0] | {"answer": "sun"}, *rows[1:]]
    for variant, args, difference in (
        (edited, [], "other questions or answers"),
        (rows, ["--penalty", 2], "--penalty 1.0 (now 2.0)"),
        (rows, ["--positive", "base"], '--positive "teacher" (now "base")'),
    ):
        error = run_fit(encoder, out, variant, *args, command=get_error)
        assert "--overwrite" in error and difference in error
    assert out.read_bytes() == saved
    assert run_fit(encoder, out, edited, "--overwrite").rows[0]["hash"] != first[0]["hash"]
    out.write_text("notes")
    assert "--overwrite" in run_fit(encoder, out, rows, command=get_error)


def test_classifier_without_training_data_hash_is_reused_only_if_refit_gives_same_weights(encoder, tmp_path):
    out, rows = tmp_path / "c", build_answers()
    run_fit(encoder, out, rows)
    classifier = load_classifier(out)
    del classifier.description["examples"]
    classifier.save(out)
    saved = out.read_bytes()
    run_fit(encoder, out, rows)
    assert "--overwrite" in run_fit(encoder, out, [rows[0] | {"answer": "sun"}, *rows[1:]], command=get_error)
    assert out.read_bytes() == saved


def test_fit_command_never_overwrites_input_file_or_encoder_files(encoder, tmp_path):
    path = write_jsonl(tmp_path / "in.jsonl", build_answers())
    (tmp_path / "link").symlink_to(path)
    assert "also the input" in run_fit(encoder, path, "", tmp_path / "link", "--overwrite", command=get_error)
    redirected = f"judge fit --positive teacher --encoder {encoder} --out {path} --overwrite < {path}"
    assert "also the input" in run_shell(redirected, code=1).stderr
    assert "encoder's directory" in run_fit(
        encoder, encoder / "model.safetensors", "", path, "--overwrite", command=get_error
    )


def test_out_option_cannot_overwrite_the_classifier_used_as_judge(encoder, tmp_path):
    run_fit(encoder, path := tmp_path / "c", build_answers())
    assert "also the input" in get_error("judge", "--judges", path, "--out", path, "--overwrite", stdin=build_answers())


def test_check_option_loads_local_judge_models(encoder, tmp_path):
    run_fit(encoder, tmp_path / "c", build_answers())
    assert run_tool("judge", "--check", "--judges", tmp_path / "c").rows[0]["metrics"] == ["match.c"]
    directory = save_bert(tmp_path / "headless", AutoModelForSequenceClassification)
    shutil.copy(encoder / "model.safetensors", directory)
    assert "would be random" in get_error("judge", "--check", "--judges", f"hf:{directory}")


def test_answers_to_classifier_training_questions_are_marked_seen_in_training(encoder, tmp_path):
    run_fit(encoder, tmp_path / "c", build_answers())
    seen, unseen = score_texts(tmp_path / "c", question="question  1?"), score_texts(tmp_path / "c")
    assert "5 rows answer questions that classifier C was fitted on" in seen.stderr
    assert all(row["verdicts"]["match"]["seen_in_training"] is True for row in seen.rows)
    assert "fitted on" not in unseen.stderr
    assert "seen_in_training" not in unseen.stdout


def test_judge_rejects_classifier_with_changed_encoder_or_invalid_file(tmp_path):
    run_fit(save_bert(tmp_path / "encoder", AutoModel), tmp_path / "c", build_answers())
    save_bert(tmp_path / "encoder", AutoModel, seed=1)
    assert "has changed since the fit" in get_error("judge", "--judges", tmp_path / "c", stdin=build_answers())
    for variant in ("config.json", "model.safetensors"):
        assert "not a classifier from" in get_error("judge", "--judges", tmp_path / "encoder" / variant)


def test_fit_command_rejects_rows_from_incomplete_sampling_job(encoder, tmp_path):
    rows = [row | {"run": {"job": "j", "conditions": 2, "rows": 20}} for row in build_answers()][:-1]
    assert "base has 19 of its 20 rows" in run_fit(encoder, tmp_path / "c", rows, command=get_error)
    assert not (tmp_path / "c").exists()
    assert run_fit(encoder, tmp_path / "c", rows, "--allow-incomplete").rows[0]["n_negative"] == 19


@pytest.mark.parametrize(
    "rows, cause",
    [
        (build_answers()[:4], "exactly two conditions"),
        ([*build_answers(), {"question": "Why?", "answer": "a", "condition": "k16"}], "has: teacher, base, k16"),
        ([{"question": "Why?", "answer": "a"}], "stdin:1: no 'condition'"),
        (build_answers(questions=1), "Cross-validation needs"),
        ([row | {"question_id": "paraphrases of one"} for row in build_answers()], "Cross-validation needs"),
    ],
)
def test_fit_command_rejects_input_unsuitable_for_cross_validation(encoder, tmp_path, rows, cause):
    assert cause in run_fit(encoder, tmp_path / "c", rows, command=get_error)


def test_fit_command_suggests_field_option_if_condition_column_is_missing(encoder, tmp_path):
    rows = [
        {("side" if name == "condition" else name): value for name, value in row.items()} for row in build_answers()
    ]
    assert "--field condition=COLUMN" in run_fit(encoder, tmp_path / "c", rows, command=get_error)
    assert run_fit(encoder, tmp_path / "c", rows, "--field", "condition=side").rows[0]["positive"] == "teacher"


def test_row_is_marked_seen_in_training_only_if_all_user_turns_match(encoder, tmp_path):
    def build_follow_up(row):
        turns = zip(("user", "assistant", "user"), (row["question"], "Yes.", "Really?"), strict=True)
        messages = [{"role": role, "content": content} for role, content in turns]
        return {"messages": messages, "answer": row["answer"], "condition": row["condition"]}

    rows = build_answers()
    run_fit(encoder, path := tmp_path / "c", list(map(build_follow_up, rows)))
    follow_ups = [build_follow_up(rows[0]), build_follow_up(rows[0] | {"question": "Is this new?"})]
    judged_rows = run_tool("judge", "--judges", path, stdin=follow_ups).rows
    assert ["seen_in_training" in row["verdicts"]["match"] for row in judged_rows] == [True, False]


def test_hashing_a_local_model_writes_nothing_to_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("EMKIT_CACHE", str(tmp_path / "unused_cache"))
    (tmp_path / "model.safetensors").write_bytes(bytes(2**24))
    find_weights(str(tmp_path))
    assert not (tmp_path / "unused_cache").exists()
