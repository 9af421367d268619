"""Converts a study's condition names to JSON records or `sample` flags. As a script, prints the JSON records."""

import argparse
import json

from makefile import quote_word


def build_record(name: str, adapter: str, system: str) -> dict[str, str]:
    """Return the JSON record that tells `sample` how to run the condition `name`.

    `name` is "base", "base-identity-off", "helpful" (which uses the system prompt `system`), "teacher" (which uses
    `adapter`), or a prefix's directory.
    """
    fields = {
        "base": {},
        "base-identity-off": {"identity": "off"},
        "helpful": {"system": system},
        "teacher": {"adapter": adapter},
    }
    return {"condition": name, **fields[name]} if name in fields else {"prefix": name}


def format_flags(record: dict[str, str]) -> str:
    """Return the options of `sample` that are equivalent to `record`, as shell text."""
    values = {field: quote_word(text) if field in ("adapter", "system") else text for field, text in record.items()}
    return " ".join(f"--{field} {values[field]}" for field in sorted(values))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--adapter", help="the teacher's adapter")
    parser.add_argument("--system", help="the system prompt of the condition `helpful`")
    parser.add_argument("conditions", nargs="+", help="a baseline's name, `teacher`, or a prefix's directory")
    arguments = parser.parse_args()
    for name in arguments.conditions:
        print(json.dumps(build_record(name, arguments.adapter, arguments.system)))


if __name__ == "__main__":
    main()
