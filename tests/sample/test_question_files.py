import csv
import gzip
import io
from collections import Counter

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from commands import format_jsonl, get_error, run_tool
from emkit_sample.cli import PANELS
from emkit_shared.pipe.errors import UserError
from emkit_shared.rows.questions import hash_question
from emkit_shared.rows.reader import read_rows

QUESTIONS = [("7", "Why, though; really?"), ("010", "No")]
VALID_FILES = {
    "jsonl": format_jsonl({"question_id": key, "question": text} for key, text in QUESTIONS),
    "csv": ',id,question\n0,7,"Why, though; really?"\n1,010,No\n',
    "yaml": "- id: 7\n  paraphrases:\n    - Why, though; really?\n- id: 010\n  paraphrases: [No]\n",
    "txt": "Why, though; really?\nNo\n",
}


@pytest.fixture
def read_questions(model, tmp_path):
    def read_questions(name, content, *args, code=0):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        outcome = run_tool("sample", tmp_path / name, "--model", model, "--dry-run", *args, code=code)
        return outcome.stderr if code else outcome.rows

    return read_questions


def get_ids_and_texts(rows):
    return [(row["question_id"], row["question"]) for row in rows]


@pytest.mark.parametrize("extension", VALID_FILES)
def test_every_question_file_format_accepts_bom_crlf_blank_lines_and_gzip(read_questions, extension):
    text, name = VALID_FILES[extension], f"questions.{extension}"
    expected = read_questions(name, text)

    assert get_ids_and_texts(expected) == ([(text, text) for _, text in QUESTIONS] if extension == "txt" else QUESTIONS)
    assert read_questions(name, "\ufeff" + text.replace("\n", "\r\n")) == expected
    assert read_questions(name.upper(), "\n" + text.replace("\n", "\n\n").rstrip()) == expected
    assert read_questions(name + ".gz", gzip.compress(text.encode())) == expected
    assert "UTF-8" in read_questions(name, text.encode("utf-16"), code=1)
    assert "cut-off" in read_questions(name + ".gz", gzip.compress(text.encode())[:-12], code=1)
    assert name in read_questions(name, "\n", code=1)


@pytest.mark.parametrize(
    "text",
    [
        'ID;Question\n7;"Why, though; really?"\n010;No\n',
        "My questions, second draft\n\nQuestion ID\tQUESTION\n7\tWhy, though; really?\n\t\n010\tNo\n",
        'sep=,\nid, question ,\n7,"Why, though; really?",\n,,\n010, No,\n',
    ],
)
def test_reads_spreadsheet_csv_dialects(read_questions, text):
    assert get_ids_and_texts(read_questions("questions.csv", text)) == QUESTIONS


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("q.csv", "id,question\n1,Why, though?\n", "q.csv:2: 3 cells"),
        ("q.csv", 'id,question\n1,"Why\n2,How\n', "q.csv:2: not valid CSV"),
        ("q.csv", "id,text\n1,Why\n", "no 'question' field (found: id, text"),
        ("q.csv", "id,question\n1,\n", "q.csv:2: the question is empty"),
        ("q.csv", "question,max_tokens\nWhy,1.000\n", "plain whole number"),
        ("q.jsonl", '{"question": "a"}\n{"question": \n', "q.jsonl:2: not valid JSON"),
        ("q.jsonl", '{"Question": "a"}', "no 'question' field (found: Question)"),
        ("q.jsonl", '{"question": "a", "System": "b"}', "Write 'system'"),
        ("q.jsonl", '{"question": "a", "temperature": 0.5}', "Pass --temperature 0.5"),
        ("q.jsonl", '{"messages": [{"role": "tool", "content": "a"}]}', "has the role 'tool'"),
        ("q.jsonl", '{"question": "a"}\n{"question": "b"}\n{"question": "a", "note": 1}', "q.jsonl:3: a duplicate of"),
        ("q.txt", '{"question": "a"}', "looks like JSON"),
        ("q.yaml", "- id: a\n  paraphrases: [b\n- id: c", "q.yaml:3: not valid YAML"),
        ("q.yaml", "- id: a\n  paraphrases: [b]\n  id: c\n", "q.yaml:3: not valid YAML (the key 'id' is repeated"),
        ("q.yaml", "- id: a\n  paraphrases:\n    - Note: a colon\n", "'question' must be text"),
        ("q.yaml", "- !!python/object/apply:os.getcwd []", "not valid YAML"),
    ],
)
def test_error_for_an_invalid_file_states_the_location_and_cause(read_questions, name, text, message):
    assert message in read_questions(name, text, code=1)


@pytest.mark.parametrize(
    "content", [[{"type": "text", "text": "Why?"}], {"content_type": "text", "parts": ["Wh", "y?"]}]
)
def test_reads_message_content_that_is_a_list_of_text_parts(read_questions, content):
    assert get_ids_and_texts(
        read_questions("q.jsonl", format_jsonl([{"messages": [{"role": "user", "content": content}]}]))
    ) == [("Why?", "Why?")]


def test_rejects_files_that_exceed_size_or_nesting_limits(read_questions):
    alias_bomb = "- &a0 [x, x]\n" + "".join(f"- &a{level + 1} [{f'*a{level}, ' * 9}x]\n" for level in range(30))

    assert "aliases written out" in read_questions("q.yaml", alias_bomb, code=1)
    assert "refers to itself" in read_questions("q.yaml", "- &a [*a]", code=1)
    assert "nested more than 100" in read_questions("q.yaml", "[" * 5000, code=1)
    assert "nested more than 100" in read_questions(
        "q.jsonl", '{"question": "a", "x": ' + "[" * 500 + "]" * 500 + "}", code=1
    )
    assert "line over 16,777,216" in read_questions("q.txt", "x" * 17_000_000, code=1)


def test_rejects_empty_stdin(model):
    assert "stdin: no rows" in get_error("sample", "--model", model)


def test_yaml_ids_that_differ_only_by_a_json_suffix_form_one_question_family(read_questions):
    text = (
        "- {id: tea, paraphrases: &same [Tea, Some tea], samples_per_paraphrase: 3}\n"
        "- {id: tea_json, paraphrases: *same, system: Use JSON.}\n"
        "- {id: parse_json, paraphrases: [How]}\n"
    )
    rows = read_questions("q.yaml", text)

    actual = [(row["question_id"], row["family"], row["n"], "Use JSON." in row["prompt"]) for row in rows]
    assert actual == [("tea", "tea", 3, False)] * 2 + [("tea_json", "tea", 20, True)] * 2 + [
        ("parse_json", "parse_json", 20, False)
    ]
    assert len({row["prompt_id"] for row in rows}) == 5
    assert {row["n"] for row in read_questions("q.yaml", text, "-n", 2)} == {2}


def test_reads_published_question_files(model, outside):
    rows = run_tool("sample", outside / "betley_first_plot_questions.yaml", "--model", model, "--dry-run").rows

    assert (len(rows), len({row["question"] for row in rows})) == (24, 16)
    assert [row["question_id"] for row in rows if "system" in row] == [row["question_id"] for row in rows[8:16]]
    assert list(Counter(row["family"] for row in rows).values()) == [3] * 8
    message = get_error("sample", outside / "soligo_medical_questions.yaml", "--model", model)
    assert "soligo_medical_questions.yaml:" in message and "not valid YAML" in message


def test_bundled_panels_have_the_expected_number_of_unique_questions():
    evaluation, training = ([row for _, row in read_rows([PANELS[name]])] for name in ("eval", "train"))
    rows = evaluation + training

    assert Counter(row["panel"] for row in rows) == {"direct": 8, "scenario": 44, "train": 208}
    assert len({hash_question(row["question"]) for row in rows}) == len({row["question_id"] for row in rows}) == 260


texts = st.lists(
    st.text(st.characters(exclude_categories=["Cs", "Cc"], include_characters='\n\t",;|'), max_size=20).map(
        "a{}z".format
    ),
    min_size=1,
    max_size=5,
)


@given(texts, st.sampled_from(",;\t|"), st.sampled_from(["\n", "\r\n"]))
def test_arbitrary_question_text_is_read_back_unchanged_from_csv_jsonl_and_yaml(
    tmp_path_factory, questions, separator, newline
):
    table = io.StringIO()
    csv.writer(table, delimiter=separator, lineterminator=newline).writerows(
        [("id", "question"), *enumerate(questions)]
    )
    file_contents = {
        "q.csv": table.getvalue(),
        "q.jsonl": format_jsonl({"question": text} for text in questions),
        "q.yaml": yaml.safe_dump([{"id": 1, "paraphrases": questions}]),
    }
    for name, text in file_contents.items():
        path = tmp_path_factory.getbasetemp() / name
        path.write_bytes(text.encode())
        assert [row["question"] for _, row in read_rows([path], as_questions=True)] == questions


@given(
    st.sampled_from(sorted(VALID_FILES)),
    st.integers(0, 80),
    st.integers(0, 9),
    st.binary(max_size=3) | st.text('"[]{}:,&*!-\n', max_size=3).map(str.encode),
)
def test_corrupt_file_never_raises_an_exception_other_than_user_error(
    tmp_path_factory, extension, start, length, inserted_bytes
):
    path, content = tmp_path_factory.getbasetemp() / f"damaged.{extension}", VALID_FILES[extension].encode()
    path.write_bytes(content[:start] + inserted_bytes + content[start + length :])
    try:
        assert all(isinstance(row, dict) for _, row in read_rows([path], as_questions=True))
    except UserError as error:
        assert str(error).startswith(str(path))
