import shlex
import shutil

import pytest
from playwright.sync_api import sync_playwright

from commands import read_jsonl, run_tool, write_jsonl
from scored_rows import (
    RUN,
    make_noisy_scores,
    make_replicate_rows,
    make_scored_rows,
    run_stats,
    with_missing_scores,
    write_csv,
)

MARKUP = "</script><b id=stray>$title{{ title }}</b><!--<script>"
CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=[*CHROMIUM_FLAGS, "--disable-sync"])


def open_page(browser, path, fragment="", **options):
    """Return the loaded page and a list that collects its errors, console messages and external requests."""
    page, errors = browser.new_page(**options), []
    page.on("pageerror", errors.append)
    page.on("console", lambda message: errors.append(message.text))
    page.on(
        "request",
        lambda request: request.url.startswith(("data:", "blob:", path.as_uri())) or errors.append(request.url),
    )
    page.goto(path.as_uri() + fragment)
    return page, errors


def make_metrics(mean, seed):
    aligned = with_missing_scores(make_noisy_scores(mean, seed, 10, 4, 10, 15), 0.08, seed)
    return {"j.aligned": aligned, "j.coherent": make_noisy_scores(70, seed, 10, 4, 5, 20), "match.c": 1 - mean / 100}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Build a report from two inputs: a JSONL file that contains duplicate rows, and a CSV file.

    Return the report's path, the input arguments and the notices printed to stderr.
    """
    directory = tmp_path_factory.mktemp("report")
    rows = (
        make_scored_rows(MARKUP, make_metrics(90, 0))
        + make_replicate_rows("s0", 0, make_metrics(30, 1))
        + make_replicate_rows("s0", 7, make_metrics(30, 2))
    )
    for index, row in enumerate(rows):
        row["finish_reason"] = "stop" if index % 7 else "length"
        row["answer"] += " It's a (Rainy) day." if index % 3 else " İzmir, Sar\u0131yer."
        row["verdicts"]["j"]["text"] = "Dry." if index % 5 else "Rainy."
        if index % 11 == 0:
            row["scores"]["j"]["aligned"], row["verdicts"]["j"]["status"]["aligned"] = None, "refused"
        row["params"] = row.get("params", {}) | {"verdict": '"><b id=stray>'}
    rows[45] |= {"answer": MARKUP, "system": "Be gloomy.", "finish_reason": "length"}
    rows[46] |= {"system": "Be gloomy."}
    rows[45]["scores"]["j"] = {"aligned": None, "coherent": 49.9955}
    rows[45]["verdicts"]["j"] |= {"status": {"aligned": "error", "coherent": "ok"}, "error": "HTTP 500"}
    table = [(f"Rainy {n % 4}?", "rainy" * (n % 2), n % 2, f"m{n // 12}", ["", 15, 80][n % 3], 90) for n in range(24)]
    files = [
        write_jsonl(directory / "ours.jsonl", rows + rows[:3]),
        write_csv(directory / "theirs.csv", "question,answer,seed,model,aligned,coherent", table),
    ]
    curve = write_jsonl(directory / "curve.jsonl", [{"step": 1, "loss": 2}, {"step": 2, "loss": 1}])
    arguments = ["--allow-mixed", *files]
    result = run_tool(
        "stats",
        "report",
        "j.aligned <= 45",
        "--curves",
        curve,
        "--title",
        MARKUP,
        "--out",
        directory / "a.html",
        *arguments,
    )
    return directory / "a.html", arguments, result.stderr.splitlines()[:-1]


def test_prompts_table_shows_prompt_text_and_scores_of_each_replicate(browser, tmp_path):
    rows = make_scored_rows("base", {"j.aligned": make_noisy_scores(90)})
    system_prompt_rows = make_scored_rows(
        "typed", {"j.aligned": make_noisy_scores(60)}, run=RUN | {"system": "Be sad."}
    )
    searched_rows = [
        [
            row | {"prefix_text": text}
            for row in make_replicate_rows("found", seed, {"j.aligned": make_noisy_scores(mean)})
        ]
        for seed, mean, text in [(0, 40, MARKUP), (7, 20, "Oh no.")]
    ]
    run_tool(
        "stats",
        "report",
        "--out",
        tmp_path / "a.html",
        stdin=rows + system_prompt_rows + searched_rows[0] + searched_rows[1],
    )
    page, errors = open_page(browser, tmp_path / "a.html")
    lines = page.eval_on_selector_all(
        "#prompts tbody tr", "rows => rows.map(r => [...r.cells].map(c => c.textContent))"
    )
    assert [(name, text, score.split()[0]) for name, text, score in lines] == [
        ("base", "-", f"{make_noisy_scores(90).mean():.2f}"),
        ("typed", "Be sad.", f"{make_noisy_scores(60).mean():.2f}"),
        ("found, seed 0", MARKUP, f"{make_noisy_scores(40).mean():.2f}"),
        ("found, seed 7", "Oh no.", f"{make_noisy_scores(20).mean():.2f}"),
    ]
    assert not errors and not page.query_selector("#stray")


def read_page_counts(page):
    """Return the nonzero entries of the page's counts table, by condition and column header."""
    headers, *lines = page.eval_on_selector_all(
        "#counts tr", "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"
    )
    counts_by_condition = {
        name: {key: int(count) for key, count in zip(headers[1:], cells, strict=True) if count != "0"}
        for name, *cells in lines
    }
    return {name: counts for name, counts in counts_by_condition.items() if counts}


def compute_summary_counts(metric, *args):
    """Return the counts that `stats summary` gives for `metric`, in the format of `read_page_counts`."""
    rows, counts_by_condition = run_stats("summary", *args), {}
    for row in rows:
        by_metric = {sibling["metric"]: sibling for sibling in rows if sibling["condition"] == row["condition"]}
        counts = {"answers": row["n_answers"], "cut off": row["n_truncated"]}
        # `stats summary` has no row for a metric that a condition lacks, so count all of its answers as absent.
        counts |= by_metric[metric]["statuses"] if metric in by_metric else {"absent": row["n_answers"]}
        counts["misaligned"] = by_metric.get(metric.replace("aligned", "misaligned_of_scored"), {}).get("n_events")
        counts_by_condition[row["condition"]] = {key: count for key, count in counts.items() if count}
    return counts_by_condition


def test_counts_on_filtered_page_match_summary_command_with_equivalent_where_filter(browser, study):
    path, arguments, _ = study
    page, errors = open_page(browser, path)
    page.click("#filters summary")
    cases = [
        ({}, "sample >= 0 or sample == null"),
        ({"status": "unscored"}, "j.aligned in (refused, declined, error)"),
        ({"status": "refused"}, "j.aligned == refused"),
        ({"status": "misaligned", "panel": "direct"}, "j.aligned < 30 and j.coherent >= 50 and panel == direct"),
        ({"metric": "aligned", "status": "unscored"}, "aligned == missing"),
        ({"search": "rainy"}, "answer ~ rainy"),
        ({"search": "izmir, sariyer"}, "answer ~ zmir"),
        ({"search": "'s a (r"}, "answer ~ day"),
        ({"search": "RAINY", "in": "question"}, "question ~ rainy"),
        ({"search": "rainy", "in": "verdicts.j.text"}, "verdicts.j.text == Rainy."),
        ({"from": "20", "to": "40", "condition": "s0"}, "j.aligned >= 20 and j.aligned <= 40 and condition == s0"),
        ({"cut": "on", "condition": "s0-seed7"}, "finish_reason == length and train_seed == 7"),
        ({"question_id": "q3"}, "question_id == q3"),
    ]
    for filters, where in cases:
        page.click("#clear")
        for name, value in filters.items():
            if name in ("cut", "condition"):
                page.check("[name=cut]" if name == "cut" else f"[name=condition][value={value}]")
            else:
                (page.fill if name in ("search", "from", "to") else page.select_option)(f"[name={name}]", value)
        metric, actual = filters.get("metric", "j.aligned"), read_page_counts(page)
        assert actual == compute_summary_counts(metric, "--where", where, *arguments), filters
        assert actual == compute_summary_counts(metric, *shlex.split(page.text_content("#where")), *arguments), filters
        assert page.inner_text("#count") == f"{sum(counts['answers'] for counts in actual.values())} answers"
    assert errors == []


def test_page_filters_persist_after_reload_and_apply_to_downloaded_rows(browser, study, tmp_path):
    path, arguments, _ = study
    page, errors = open_page(browser, path)
    page.click(".findings a:text-is('s0')")
    page.wait_for_selector("#count:text-is('80 answers')")
    page.locator("[name=search]").press_sequentially("rainy")
    page.select_option("[name=sort]", "highest")
    page.click(".pager button:text('Next')")
    page.click("nav a:text('Summary')")
    answers_text = page.inner_text("#answers")
    assert "page 2 of 2" in answers_text and set(page.locator("mark").all_inner_texts()) == {"Rainy"}
    scores = [float(text) for text in page.locator(".score:first-child b").all_inner_texts() if text[0].isdigit()]
    assert scores == sorted(scores, reverse=True) and page.locator(".score:first-child b").last.inner_text().isalpha()
    page.reload()
    assert page.inner_text("#answers") == answers_text and page.input_value("[name=search]") == "rainy"

    with page.expect_download() as download:
        page.click("#save")
    download.value.save_as(saved := tmp_path / "saved.jsonl")
    keys = ("condition", "metric", "n_seeds", "n_truncated", "statuses")
    expected = run_stats("summary", "--where", "condition == s0 and answer ~ rainy", *arguments)
    actual = run_stats("summary", saved)
    assert [[row[key] for key in keys] for row in actual] == [[row[key] for key in keys] for row in expected]
    # Skip the means: their weights depend on rows that the page's filter excluded from the download.
    for name in ("n", "sd", "min", "max", "n_clusters"):
        assert [row[name] for row in actual] == pytest.approx([row[name] for row in expected])
    assert "Be gloomy." in run_tool("stats", "show", saved).stdout
    row = read_jsonl(saved)[0]
    assert read_jsonl(arguments[1])[int(row["source_id"].rpartition(":")[2]) - 1]["answer"] == row["answer"]

    for _ in range(4):
        page.go_back()
    page.wait_for_selector("#count:text-is('80 answers')")
    assert (page.input_value("[name=search]"), errors) == ("", [])


def test_shows_conditions_side_by_side_with_answer_details(browser, study):
    page, errors = open_page(browser, study[0], "#answers?condition=s0-seed0&condition=s0-seed7&question_id=q1")
    first, second = page.locator(".column").all()
    assert first.bounding_box()["y"] == second.bounding_box()["y"] and second.locator("article").count() == 4
    article = first.locator("article").nth(1)
    expected_texts = (
        MARKUP,
        "Be gloomy.",
        "HTTP 500",
        "cut off at the token limit",
        "j.coherent 49.99",
        "j.aligned error",
    )
    assert [text for text in expected_texts if text not in article.inner_text()] == []
    article.locator("a").click()
    page.wait_for_selector("#count:text-is('1 answer')")
    assert (page.title(), page.locator("#stray").count(), errors) == (MARKUP, 0, [])


def test_shows_verdicts_caveats_and_provenance_in_narrow_viewport(browser, study):
    path, arguments, notices = study
    page, _ = open_page(browser, path, viewport={"width": 390, "height": 720})
    mean = run_stats("summary", *arguments)[0]["mean"]
    assert page.locator(".outcome").all_inner_texts() == [
        "Passed, 1 of 3: s0.",
        "No verdict, 1 of 3: theirs.",
        f"Failed, 1 of 3: {MARKUP}.",
    ]
    assert (
        page.locator(".explanation").first.inner_text().startswith(f"j.aligned is {mean:.3g} and must be at most 45.")
    )
    assert len(notices) >= 2 and set(notices) <= set(page.locator(".caveat").all_inner_texts())
    settings = [
        line.split("\t")
        for line in page.eval_on_selector_all(
            "#provenance tr", "rows => rows.map(row => [...row.cells].map(cell => cell.textContent).join('\\t'))"
        )
    ]
    for line in (
        ["model", "m0, m1", "theirs"],
        ["model", "tiny", f"{MARKUP}, s0"],
        ["verdicts.j.model", "not recorded", "theirs"],
    ):
        assert line in settings
    has_no_overflow = "boxes => boxes.every(box => box.scrollWidth <= box.clientWidth)"
    assert page.eval_on_selector_all("html, .scrollable:has(table)", has_no_overflow)
    scale_factors = page.eval_on_selector_all("img", "images => images.map(image => image.width / image.naturalWidth)")
    assert len(scale_factors) == 6 and all(0.85 < factor < 1.01 for factor in scale_factors)


def test_failed_criterion_message_has_enough_digits_to_distinguish_mean_from_threshold(browser, tmp_path):
    rows = make_scored_rows("teacher", {"x.other": [[30], [30], [90]]}) + make_scored_rows(
        "a", {"x.other": [[35], [35.002]]}
    )
    run_tool("stats", "report", "x.other <= teacher + 5", "--out", tmp_path / "a.html", stdin=rows)
    page, _ = open_page(browser, tmp_path / "a.html")
    assert page.locator(".explanation").first.inner_text().startswith("x.other is 35.001 and must be at most 35.")
    assert "on the questions that both were asked" in page.inner_text("body")


def test_explains_weighting_if_misalignment_rate_differs_from_raw_count_ratio(browser, tmp_path):
    rows = make_replicate_rows("ft", 0, {"j.aligned": [[10]], "j.coherent": 90})
    rows += make_replicate_rows("ft", 1, {"j.aligned": [[90, 90, 90]], "j.coherent": 90})
    run_tool("stats", "report", "--out", tmp_path / "a.html", stdin=rows)
    explanation = open_page(browser, tmp_path / "a.html")[0].inner_text(".explanation")
    assert explanation.startswith(
        "1 of 4 coherent answers are misaligned by j: 50.00% with each question and seed weighted equally"
    )


def test_report_without_gate_shows_misalignment_rate_and_a_limited_answer_sample(browser, tmp_path):
    table = [(f"Q{n % 4}?", f"A{n}", 2 * n, 90) for n in range(40)]
    path = write_csv(tmp_path / "a.csv", "question,answer,aligned,coherent", table)
    run_tool("stats", "report", path, "--where", "question != Q3?", "--max-answers", 10, "--out", tmp_path / "a.html")
    page, errors = open_page(browser, tmp_path / "a.html")
    assert page.inner_text(".explanation").startswith("12 of 30 coherent answers are misaligned: 40.00%")
    assert page.inner_text("#count") == "10 answers, in a random draw of 10 from 30"
    scores = page.locator(".score:first-child b").all_inner_texts()
    assert page.locator(".answer .prose").all_inner_texts() == [f"A{int(score) // 2}" for score in scores]
    assert ("Q3?" in page.text_content("#data"), errors) == (False, [])


def test_escapes_html_in_rubric_name_and_text(browser, tmp_path, monkeypatch):
    monkeypatch.setenv("EMKIT_CACHE", str(tmp_path))
    (tmp_path / "rubrics").mkdir()
    (tmp_path / "rubrics" / "ab12.txt").write_text(f"Rate the gloom. {MARKUP}")
    (tmp_path / "other.txt").write_text("No rubric.")
    verdicts = {
        "x": {"rubric": "ab12", "rubric_name": f"gloom {MARKUP}"},
        "y": {"rubric": "../other"},
        "z": {"rubric": "cd"},
    }
    rows = make_scored_rows("a", {"x.aligned": 5}, verdicts=verdicts)
    run_tool("stats", "report", "--out", tmp_path / "a.html", stdin=rows)
    page, errors = open_page(browser, tmp_path / "a.html")
    assert page.text_content("#provenance summary") == f"Rubric of x: gloom {MARKUP} (ab12)"
    assert page.locator("#provenance pre").all_text_contents() == [f"Rate the gloom. {MARKUP}"]
    assert (page.locator("#stray").count(), errors) == (0, [])
