"""Font fallback and escaping for the input text that appears in figures."""

from collections.abc import Iterable
from contextlib import suppress
from functools import cache

import matplotlib
from matplotlib import font_manager
from matplotlib.ft2font import FT2Font

from emkit_shared.pipe.terminal import escape_control_characters
from emkit_stats.table.formatting import MAX_LABEL_WIDTH, shorten_labels


def escape_missing_glyphs(text: str) -> str:
    """Escape the characters that no installed font contains, except in SVG output, which uses the viewer's fonts."""
    text = escape_control_characters(text)
    if text.isascii() or matplotlib.rcParams["svg.fonttype"] == "none":
        return text
    return "".join(
        character if find_font_family(character) else character.encode("unicode_escape").decode() for character in text
    )


def build_labels(names: Iterable[str], width: int = MAX_LABEL_WIDTH) -> dict[str, str]:
    """Map each of `names` to a unique, escaped label, shortened to `width` characters where possible."""
    escaped = {name: escape_missing_glyphs(name) for name in names}
    labels = shorten_labels(escaped.values(), width)
    return {name: labels[text] for name, text in escaped.items()}


@cache
def find_font_family(character: str) -> str | None:
    """Return the family of a font that contains `character`, preferring matplotlib's default, or None."""
    default = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    if default.get_char_index(ord(character)):
        return default.family_name
    for path, font in _load_system_fonts().items():
        if font.get_char_index(ord(character)):
            # Register the font, because matplotlib's font cache omits fonts installed after the cache was built.
            font_manager.fontManager.addfont(path)
            return font.family_name
    return None


@cache
def _load_system_fonts() -> dict[str, FT2Font]:
    fonts = {}
    for path in sorted(font_manager.findSystemFonts()):
        with suppress(OSError, RuntimeError):
            # Skip bitmap fonts, such as emoji fonts, which cannot be scaled.
            if (font := FT2Font(path)).scalable:
                fonts[path] = font
    return fonts
