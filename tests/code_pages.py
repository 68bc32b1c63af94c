import re
from pathlib import Path

PAGES = Path(__file__).parents[1] / "docs" / "codes"
IMPORTS = "import numpy as np, torch, torch.nn.functional as F\nfrom torch import nn\n"


def examples_of(code):
    """The failing and the mended example on the code's page."""
    return re.findall(r"```python\n(.*?)```", (PAGES / f"{code}.md").read_text(encoding="utf-8"), re.DOTALL)
