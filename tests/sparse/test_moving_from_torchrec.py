import re
from pathlib import Path

import torch

from tests.support.peer import import_peer

PAGE = Path(__file__).parents[2] / "docs" / "torchrec.md"


def test_the_manuals_example_gives_the_same_rows_under_either_import():
    import_peer("torchrec")
    example = re.search(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[1]
    ours, theirs = {}, {}
    exec(example, ours)
    exec(example.replace("import forerec as fr", "import torchrec as fr"), theirs)
    assert type(theirs["tables"]).__module__.startswith("torchrec")
    ours["tables"].load_state_dict(theirs["tables"].state_dict())
    torch.testing.assert_close(ours["tables"](ours["features"])["history"], theirs["pooled"])
