"""Reading Parquet files, and CSV files with any common separator and optional title lines above the header."""

import ast
import csv
import math
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, islice, product
from typing import IO, Any

from emkit_shared.pipe.errors import UserError, get_first_line
from emkit_shared.pipe.files.inputs import MAX_LINE_CHARACTERS
from emkit_shared.pipe.files.jsonl import LocatedRow, decode_row, encode_json

SEPARATORS = ",;\t|"
HEADER_SEARCH_LINES = 30
# Tokenises a printed Python or NumPy list into strings, NumPy's `array(...)` syntax, words and single characters.
_LITERAL_TOKEN = re.compile(
    r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|(?P<wrapper>array\(|,\s*dtype=[\w'<]+\)|(?<=\])\))|[\w.+-]+|\S"""
)


def read_csv_rows(
    lines: Iterator[str],
    name: str,
    is_known_column: Callable[[str], bool],
    expected_columns: str,
    remedy: str = "",
) -> Iterator[LocatedRow]:
    """Yield (location, {column: text}) for each CSV row. Column names are normalised: `Question ID` to `question_id`.

    The header is the line with the most names that `is_known_column` accepts, among the first HEADER_SEARCH_LINES.
    If there is no header, the error message includes `expected_columns` and `remedy`.
    Unnamed columns, empty rows and repeated headers are skipped.
    """
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    head = list(islice(lines, HEADER_SEARCH_LINES))
    header_line, separator = _find_header(head, is_known_column)
    if not separator:
        problem = f"no header with {expected_columns} in its first {HEADER_SEARCH_LINES} lines"
        raise UserError(f"{name}: {problem}. {remedy}".rstrip())
    reader = csv.reader(chain(head[header_line:], lines), delimiter=separator, strict=True)
    start = header_line + 1
    is_empty = True
    try:
        header = next(reader)
        columns = _index_columns(header, f"{name}:{start}")
        last_index = max(columns)
        start = header_line + reader.line_num + 1
        for cells in reader:
            location = f"{name}:{start}"
            start = header_line + reader.line_num + 1
            if cells == header or not any(map(str.strip, cells)):
                continue
            if len(cells) <= last_index or (len(cells) > len(header) and any(map(str.strip, cells[len(header) :]))):
                advice = f"Quote text that holds {separator!r}, and remove notes below the table."
                raise UserError(f"{location}: {len(cells)} cells under a header of {len(header)}. {advice}")
            is_empty = False
            yield location, {column: cells[index] for index, column in columns.items()}
    except csv.Error as error:
        raise UserError(f"{name}:{start}: not valid CSV ({error}). Check this row's quotes.") from error
    if is_empty:
        raise UserError(f"{name}: a header but no rows.")


def read_parquet_rows(file: IO[bytes], name: str) -> Iterator[LocatedRow]:
    """Yield (location, {column: text}) for each Parquet row. Column names become snake_case; NaN becomes None."""
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise UserError(f"{name}: Parquet needs pyarrow. Install this tool with its [parquet] extra.") from error
    try:
        table = pyarrow.parquet.ParquetFile(file)
        header = table.schema_arrow.names
        columns = {header[index]: column for index, column in _index_columns(header, name).items()}
        rows = (row for batch in table.iter_batches(1024, columns=list(columns)) for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            nan_keys = {key for key, value in row.items() if isinstance(value, float) and math.isnan(value)}
            yield f"{name}: row {number}", {columns[key]: None if key in nan_keys else row[key] for key in columns}
    except MemoryError:
        raise
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{name}: not a whole Parquet file ({get_first_line(error)}).") from error


def parse_list_cell(cell: Any) -> list[Any] | None:
    """Return the table value `cell` as a list, or None if it is not one. Text is parsed as JSON, Python or NumPy."""
    value = parse_cell(cell) if isinstance(cell, str) else cell
    return value if isinstance(value, list) else None


def parse_cell(text: str) -> Any:
    """Parse `text` as a list or dict in JSON, Python or NumPy syntax. Return None if it is neither."""
    if not text.lstrip().startswith(("[", "{")):
        return None
    with suppress(UserError):
        return decode_row(f'{{"cell":{text}}}', "")["cell"]
    parse_errors = (UserError, ValueError, TypeError, SyntaxError, AttributeError, RecursionError, MemoryError)
    with suppress(*parse_errors), warnings.catch_warnings(action="ignore"):
        return decode_row(encode_json({"cell": ast.literal_eval(_convert_numpy_literal(text))}), "")["cell"]
    return None


def _convert_numpy_literal(text: str) -> str:
    """Return `text` as a Python literal: remove `array(...)` wrappers, and add the commas that NumPy omits."""
    tokens: list[str] = []
    for match in _LITERAL_TOKEN.finditer(text):
        if not match["wrapper"]:
            if tokens and tokens[-1] not in "[{(,:" and match[0] not in "]}),:":
                tokens.append(",")
            tokens.append(match[0])
    return "".join(tokens)


def normalize_column_name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip().lower())


def _find_header(head: list[str], is_known_column: Callable[[str], bool]) -> tuple[int, str]:
    """Find the CSV header, the line of `head` with most known columns. Return (index, separator), or (0, "")."""
    best_count, best = 0, (0, "")
    for index, separator in product(range(len(head)), SEPARATORS):
        cells = next(csv.reader([head[index]], delimiter=separator, skipinitialspace=True), [])
        if (count := len(set(filter(is_known_column, map(normalize_column_name, cells))))) > best_count:
            best_count, best = count, (index, separator)
    return best


def _index_columns(header: list[str], location: str) -> dict[int, str]:
    columns: dict[str, int] = {}
    for index, name in enumerate(map(normalize_column_name, header)):
        if name in columns:
            raise UserError(f"{location}: two columns are named {name!r}. Rename or remove one.")
        if name and not name.startswith(("unnamed:", "__index_level_")):
            columns[name] = index
    return {index: name for name, index in columns.items()}
