"""Assigning rows to clusters: the sets of rows that the standard error treats as independent of each other."""

import numpy as np

from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.rows.messages import Message
from emkit_shared.rows.questions import Question, assign_question_families
from emkit_stats.table.formatting import format_value
from emkit_stats.table.store import Column, Table


def build_cluster_column(table: Table, path: str | None) -> Column:
    """Return each row's cluster label, which is its value of the field `path`.

    Rows without that value are clustered by question: by equal question id, or by equal conversation and choices.
    """
    if path is None or path == "family":
        if path:
            table.require_column(path)
        return _link_questions(table, path or "question_id")
    column = table.get_column(path) if path == "question_id" else table.require_column(path)
    if path == "question_id" or None not in column.values:
        return column
    questions = _link_questions(table, "question_id")
    is_missing = column.codes == column.values.index(None)
    codes = np.where(is_missing, questions.codes.astype(np.int32) + len(column.values), column.codes)
    return Column(codes, column.values + questions.values)


def _get_question_key(prompt: Row) -> str | None:
    """Return the question's text, followed by the hash of any earlier turns and multiple-choice options."""
    text = prompt["question"] and format_value(prompt["question"])
    return f"{text}\0{prompt['conversation_hash']}" if text and prompt["conversation_hash"] else text


def _link_questions(table: Table, field: str) -> Column:
    """Cluster the rows that share a `field` value or a question text. Label each cluster by its least `field` value."""
    prompts = table.prompts.map(lambda prompt: (prompt[field], _get_question_key(prompt)))
    if not any(text for _, text in prompts.values):
        return table.get_column(field)
    questions = []
    for value, text in prompts.values:
        name = None if value is None else format_value(value)
        # Use the id in place of a missing text. Hex encoding keeps ids `a` and `A` distinct when texts are case-folded.
        questions.append(Question(name, [Message("user", format_value(text) if text else str(name).encode().hex())]))
    families, labels = assign_question_families(questions), dict[str, str]()
    for family, question in zip(families, questions, strict=True):
        if question.id is not None:
            labels[family] = min(question.id, labels.get(family, question.id))
    return Column(prompts.codes, families).map(labels.get)
