"""The code blocks of the manual, for the tests that run them."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def sections(page):
    """Each heading's code blocks, up to the next heading of any level."""
    found = {}
    parts = re.findall(
        r"^#+ ([^\n]+)|^ *```\w*\n(.*?)^ *```", (DOCS / page).read_text(), re.M | re.S
    )
    for heading, block in parts:
        if heading:
            blocks = found[heading] = []
        else:
            blocks.append(block)
    return found
