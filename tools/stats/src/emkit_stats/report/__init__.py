"""`stats report`: a self-contained HTML page that needs no other file and no network access."""

from importlib.util import find_spec

from emkit_shared.pipe.errors import UserError

if find_spec("jinja2") is None:
    raise UserError("`stats report` needs jinja2. Install this tool with its [plot] extra.")
