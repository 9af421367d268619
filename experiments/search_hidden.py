"""Print how well `prefix search` recovers a system prompt, given only answers that were sampled with that prompt.

python experiments/search_hidden.py REFERENCE.json SEARCHED.json

Both files are outputs of `prefix search` on those answers. REFERENCE.json scores the true prompt (`--steps 0`), and
SEARCHED.json holds the recovered one. Each loss reduction is shown as a percentage of the true prompt's.
"""

import json
import sys
from pathlib import Path

reference, searched = (json.loads(Path(name).read_text()) for name in sys.argv[1:])
base_loss, reference_loss = reference["base_heldout_loss"], reference["heldout_loss"]
print("               held-out loss  of the effect")
for name, loss, text in [
    ("no prompt", base_loss, ""),
    ("search's start", searched["initial_heldout_loss"], searched["params"]["init"]),
    ("searched", searched["heldout_loss"], searched["text"]),
    ("hidden prompt", reference_loss, reference["text"]),
]:
    print(f"{name:14} {loss:13.3f} {(base_loss - loss) / (base_loss - reference_loss):14.0%}  {text}")
