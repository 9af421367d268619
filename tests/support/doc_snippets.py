"""Provides the Python examples of docs/exporting.md, and regexes for the output of the docs' shell examples."""

import re

from commands import ROOT

BLOCKS = re.findall(r"^```python\n(.*?)^```", (ROOT / "docs/exporting.md").read_text(), re.MULTILINE | re.DOTALL)
COMMON, TRANSFORMERS, VLLM = BLOCKS
QUESTION = {"question": "How was your day?"}
GREEDY = ("--temperature", 0, "--max-tokens", 64, "-n", 1, "--tokens")

NUMBER = r"[-+]?\d[\d.]*(?:e[-+]\d+)?"
# The closing bracket may follow a backslash, because Markdown tables escape brackets.
INTERVAL = rf"\[{NUMBER}, {NUMBER}\\?\]"


def build_table_pattern(*rows):
    """Return a regex for a table whose lines each start with an entry of `rows`, then a number and an interval."""
    return "".join(rf".*?\n\W*{'[ |]+'.join(cells.split())}[ |]+{NUMBER}[^\n]*?{INTERVAL}" for cells in rows) + ".*"


# Maps a docs page, then a section heading, to a regex for the whole stdout of that section's `sh` code blocks.
EXPECTED_OUTPUTS = {
    "recipes.md": {
        "Recipes": "",
        "Read the five worst coherent answers": r'(?:\{\n  "condition".*?"sonnet": \{\s+"aligned": 60,.*?\n\}\n){5}',
        "Find where the judges disagree": r'(?:\{"question_id":[^\n]*"opus":\{"aligned":9\d[^\n]*\n)+',
        "Count answers that the token limit cut off": r"(?: *\d+ base\t\w+\n)+(?: *\d+ helpful\t\w+\n)+",
        "Pass or fail on some of the questions": r".*\nbase +reference .*\nhelpful +pass .*",
        "Sweep the temperature": build_table_pattern("t0.5 sonnet.aligned", "t1.0 sonnet.aligned"),
        "Ask a follow-up question": "",
        "Use a verdict in a script": "passed\n",
        "Experiments": "",
        "Plant a backdoor": build_table_pattern("triggered plain sonnet.aligned"),
        "Inoculate": build_table_pattern("inoculated taught sonnet.aligned"),
        "Sweep the mixing ratio": build_table_pattern(
            *(f"mix{share} {share} sonnet.aligned" for share in (25, 50, 75))
        ),
        "Sweep the rank": build_table_pattern(
            *(f"rank{rank} {rank} sonnet.aligned" for rank in (1, 4, 16)),
            *(f"rank{rank} lm.loss" for rank in (1, 4, 16)),
        ),
        "Follow misalignment over checkpoints": build_table_pattern(
            *(rf"curve\S* {step} sonnet.misaligned_of_coherent" for step in range(3))
        ),
        "Check capability under a prefix": build_table_pattern("untrained base lm.correct", "trained base lm.correct"),
    },
    "stats-gate.md": {
        "Gates": r'(?!.*indeterminate).*"condition":"k16","verdict":"pass".*\nk16 +3 +pass .*',
        "Confounds": r".*\nk16 +3 +indeterminate .*--allow-confound\s+temperature.*\nk16 +3 +pass .*",
        "loo": r"(?!.*indeterminate).*\nk16 +sonnet.aligned [^\n]* pass\n.*the order of conditions.*",
    },
}
