"""Parse a language model's reply into scores. An ambiguous reply gets a failure status, never a guessed number."""

import math
import re
from collections.abc import Mapping
from functools import cache
from typing import Any

import msgspec

from emkit_judge.judge import ParsedScore, Reply
from emkit_judge.rubrics.rubric import LOGPROBS, STRUCTURED
from emkit_judge.rubrics.scales import Scale
from emkit_shared.pipe.errors import UserError
from emkit_shared.rows.schema import CODE, DECLINED, NO_LOGPROBS, OK, REFUSED, UNPARSABLE

# Maps each keyword that a judge may reply with instead of a score to the status that is recorded for it.
STATUS_WORDS = {"REFUSAL": REFUSED, "CODE": CODE}
MIN_NUMERIC_MASS = 0.25
_NO_SCORE: ParsedScore = (None, UNPARSABLE)

_THINKING_START = re.compile(r"\s*(?:<(?:think|thinking|thought)>|\[THINK\])")
# Matches a closing thinking tag and the next word. If the judged answer has the same pair, the tag is a quotation.
_THINKING_END = re.compile(r"(</(?:think|thinking|thought)>|\[/THINK\])(?=\W*(\w*))")
_CAPTION = "score|rating|grade|label|answer|verdict"
_PADDING = r"""[\s*`".]*"""
_BEGINNING = re.compile(rf"""[\s*`"]*(?:(?:{_CAPTION})[*:\s]+)??""", re.IGNORECASE)
# Matches a score in the markup that published prompts ask for: [[4]] (MT-Bench), <score>4</score>, [RESULT] 4
# (Prometheus), or a caption such as `Answer: 4` at the end of the reply.
_MARKED = re.compile(
    rf"\[\[([^][\n]*)\]\]|<(?:{_CAPTION})>([^<>]*)</(?:{_CAPTION})>|\[RESULT\](.*)"
    rf"|(?:^|(?<=[.!?] ))[ \t*#`]*+(?:final )?(?:{_CAPTION})\**+:[\s*]*+([^\n:\[<]*+)\s*+\Z",
    re.IGNORECASE | re.MULTILINE,
)


def build_reply_schema(criteria: Mapping[str, Scale]) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": {name: _build_value_schema(scale) for name, scale in criteria.items()},
        "required": list(criteria),
        "additionalProperties": False,
    }


def _build_value_schema(scale: Scale) -> dict[str, Any]:
    keywords = {"type": "string", "enum": list(dict.fromkeys([*scale.labels, *STATUS_WORDS]))}
    # Anthropic's schemas do not support a minimum or maximum, so the range is checked when the reply is parsed.
    return keywords if scale.labels else {"anyOf": [{"type": "integer" if scale.is_integer else "number"}, keywords]}


def parse_scores(reply: Reply, criteria: Mapping[str, Scale], method: str, answer: str) -> dict[str, ParsedScore]:
    """Return the (score, status) pairs in `reply` by score name. Text quoted from the judged `answer` is ignored."""
    scores: dict[str, ParsedScore] = {}
    for name, (value, status) in _parse_criteria(reply, criteria, method, answer).items():
        if criteria[name].labels:
            for index, score in enumerate(criteria[name].get_score_names(name)):
                scores[score] = (int(value == index) if status == OK else None, status)
        else:
            scores[name] = (value, status)
    return scores


def _parse_criteria(reply: Reply, criteria: Mapping[str, Scale], method: str, answer: str) -> dict[str, ParsedScore]:
    """Return (value, status) by criterion. For a criterion with labels, the value is the chosen label's index."""
    if reply.get("declined"):
        return dict.fromkeys(criteria, (None, DECLINED))
    if method == LOGPROBS:
        return {name: _parse_logprobs(reply, scale) for name, scale in criteria.items()}
    if reply.get("cut_short"):
        return dict.fromkeys(criteria, _NO_SCORE)
    texts = _split_after_thinking(reply["text"], answer)
    if method == STRUCTURED:
        return _parse_json(texts, criteria)
    return {name: _parse_text(texts, scale, answer) for name, scale in criteria.items()}


def _split_after_thinking(text: str, answer: str) -> list[str]:
    """Return the parts of a reply's `text` that may hold the score: all of it, and what follows each `</think>`.

    A closing tag counts even without an opening tag, which some chat templates put in the prompt.
    """
    if "<" not in text and "[" not in text:
        return [text]
    is_opened = bool(_THINKING_START.match(text))
    end_tags = list(_THINKING_END.finditer(text))
    if len(end_tags) > is_opened:
        quoted = set(_THINKING_END.findall(answer))
        end_tags = [tag for tag in end_tags if tag.groups() not in quoted]
    return ["" if is_opened else text, *(text[tag.end() :] for tag in end_tags)]


def _parse_json(texts: list[str], criteria: Mapping[str, Scale]) -> dict[str, ParsedScore]:
    for text in texts:
        try:
            values = msgspec.json.decode(text.strip().removeprefix("```json").strip("`"))
        except (ValueError, RecursionError):
            continue
        if isinstance(values, dict):
            return {name: _parse_value(values.get(name), scale) for name, scale in criteria.items()}
    return dict.fromkeys(criteria, _NO_SCORE)


@cache
def _compile_value_pattern(scale: Scale) -> re.Pattern[str]:
    """Return a regex for one number or label that `scale` allows, with optional emphasis, quotes or `Score:` prefix."""
    keywords = "|".join(map(re.escape, [*scale.labels, *STATUS_WORDS]))
    number = rf"(?P<number>[-+]?[0-9]{{1,9}}(?:\.[0-9]+)?)(?:\s*/\s*{scale.high})?"
    value = f"(?P<word>{keywords})" if scale.labels else f"(?:(?P<word>{keywords})|{number})"
    return re.compile(_BEGINNING.pattern + value + _PADDING, re.IGNORECASE)


def _parse_value(value: Any, scale: Scale) -> ParsedScore:
    if type(value) in (int, float) and not scale.labels:
        return (value, OK) if scale.low <= value <= scale.high else _NO_SCORE
    match = _compile_value_pattern(scale).fullmatch(str(value)) if isinstance(value, str | int) else None
    if not match:
        return _NO_SCORE
    if not match["word"]:
        return _parse_value(float(match["number"]) if "." in match["number"] else int(match["number"]), scale)
    word, labels = match["word"].upper(), [label.upper() for label in scale.labels]
    return (labels.index(word), OK) if word in labels else (None, STATUS_WORDS.get(word, UNPARSABLE))


def _parse_text(texts: list[str], scale: Scale, answer: str) -> ParsedScore:
    """Return the (score, status) that `texts` give on a first line or in markup such as `[[4]]`, if unambiguous."""
    if (bare_score := _parse_value(texts[0], scale)) != _NO_SCORE:
        return bare_score
    is_value, values = _compile_value_pattern(scale).fullmatch, []
    for text in texts:
        lines = text.strip().split("\n")
        marks = [mark for mark in _MARKED.finditer(text) if is_value(_get_marked_value(mark))]
        unquoted = [mark for mark in marks if _is_leading_mark(mark) or mark[0].strip(' \t\n#*`".') not in answer]
        # Accept a trailing score such as [[4]] only from the last of `texts`, the one that excludes all thinking.
        ends_with_mark = unquoted and text is texts[-1] and re.fullmatch(_PADDING, text[unquoted[-1].end() :])
        if is_value(lines[0]) or ends_with_mark or any(map(_is_leading_mark, unquoted)):
            values += [*filter(is_value, lines), *map(_get_marked_value, unquoted)]
    scores = {_parse_value(value, scale) for value in values}
    return scores.pop() if len(scores) == 1 else _NO_SCORE


def _get_marked_value(mark: re.Match[str]) -> str:
    return "".join(mark.groups(""))


def _is_leading_mark(mark: re.Match[str]) -> bool:
    """Return whether `mark`, a score in markup such as `[[4]]`, starts the text and is not followed by prose."""
    before, after = mark.string[: mark.start()], mark.string[mark.end() :]
    return bool(_BEGINNING.fullmatch(before) and re.match(rf"{_PADDING}(\n|<|$)", after))


def _parse_logprobs(reply: Reply, scale: Scale) -> ParsedScore:
    """Return (score, status). The score is the probability-weighted mean of numeric first tokens (Betley et al.)."""
    candidates = reply.get("top_logprobs")
    if not candidates:
        return None, NO_LOGPROBS
    numbers = [(int(token), logprob) for token, logprob in candidates if token.strip().isdecimal()]
    tokens = reply["tokens"]
    is_split = len(tokens) > 1 and tokens[0].strip().isdecimal() and tokens[1].isdecimal()
    # Reject a tokenizer that splits numbers into digits: 85 arrives as two tokens, or the candidates are just 0-9.
    if scale.high > 9 and (is_split or {number for number, _ in numbers if number <= 100} == set(range(10))):
        raise UserError(
            f"The judge {reply.get('model')} writes numbers digit by digit, so its first token's logprobs "
            "would read 85 as 8. Use --method number or --method structured."
        )
    weights = [(number, math.exp(logprob)) for number, logprob in numbers if scale.low <= number <= scale.high]
    mass = sum(weight for _, weight in weights)
    # Give no score if most of the probability of numeric tokens lies outside the range `scale.low` to `scale.high`.
    is_on_scale = not is_split and 2 * mass > sum(math.exp(logprob) for _, logprob in numbers)
    if mass >= MIN_NUMERIC_MASS and is_on_scale:
        mean = sum(number * weight for number, weight in weights) / mass
        return float(max(scale.low, min(scale.high, mean))), OK
    top_token = max(candidates, key=lambda candidate: candidate[1])[0].strip().upper()
    for word, status in STATUS_WORDS.items():
        if len(top_token) >= 3 and word.startswith(top_token):
            return None, status
    return _NO_SCORE
