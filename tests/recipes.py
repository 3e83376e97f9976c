"""The manual's recipes that need ranks or other packages, for the tests that can run them."""

import re
from pathlib import Path


def recipe_in(page, word):
    """The one `py` block of that page that has this word."""
    text = (Path(__file__).parent.parent / "docs" / page).read_text()
    (block,) = [x for x in re.findall(r"^```py\n(.*?)^```", text, re.DOTALL | re.M) if word in x]
    return block
