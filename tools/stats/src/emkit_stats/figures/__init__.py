"""The figures of `stats plot` and `stats report`. Importing this package requires matplotlib."""

from importlib.util import find_spec

from emkit_shared.pipe.errors import UserError

if find_spec("matplotlib") is None:
    raise UserError("Figures need matplotlib. Install this tool with its [plot] extra.")
