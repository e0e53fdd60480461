"""The table of directives as people read it: in --help and in docs/configuration.md."""

import sys
import textwrap
from pathlib import Path

from shardkv.config.catalog import BY_NAME, EFFECTIVE
from shardkv.config.directive import Directive, Mutability
from shardkv.config.foreign import INERT, REFUSED
from shardkv.config.kinds import Size

MARKER = "<!-- The rest is generated: python -m shardkv.config.reference docs/configuration.md -->"


def help_text(names: list[str] | None = None) -> str:
    """Describes the named directives, or all that have an effect."""
    entries = []
    for directive in EFFECTIVE if names is None else [BY_NAME[name] for name in names]:
        default = _default(directive)
        text = f"{directive.help} Default: {default}" if default else directive.help
        entries.append(f"  --{directive.name} {directive.kind.syntax}")
        entries += textwrap.wrap(text, 80, initial_indent=" " * 6, subsequent_indent=" " * 6)
    return "\n".join(entries)


def with_reference(page: str) -> str:
    """`page` with everything after the marker written afresh."""
    inert = ", ".join(f"`{name}`" for name in sorted(each.name for each in INERT))
    sections = [
        MARKER,
        "## Directives",
        "| directive | value | default | CONFIG SET | meaning |\n|---|---|---|---|---|\n"
        + "\n".join(_row(directive) for directive in EFFECTIVE),
        "## Refused",
        "Any value but the one that turns the feature off stops the start and fails CONFIG SET.",
        "| directive | why |\n|---|---|\n"
        + "\n".join(f"| {_names(each)} | {each.refusal} |" for each in REFUSED),
        "## Accepted without effect",
        textwrap.fill(inert + ".", 100, break_on_hyphens=False),
    ]
    return page.partition(MARKER)[0] + "\n\n".join(sections) + "\n"


def _row(directive: Directive) -> str:
    default = _default(directive)
    cells = [
        _names(directive),
        ", ".join(f"`{form}`" for form in directive.kind.syntax.split("|")),
        f"`{default}`" if default else "",
        "yes" if directive.change is Mutability.LIVE else "no",
        directive.help,
    ]
    return f"| {' | '.join(cells)} |"


def _names(directive: Directive) -> str:
    return ", ".join(f"`{name}`" for name in (directive.name, *directive.old_names))


def _default(directive: Directive) -> str:
    if isinstance(directive.kind, Size) and directive.default >= 2**20:
        return f"{directive.default >> 20}mb"
    return directive.kind.show(directive.default)


if __name__ == "__main__":
    page_path = Path(sys.argv[1])
    page_path.write_text(with_reference(page_path.read_text()))
