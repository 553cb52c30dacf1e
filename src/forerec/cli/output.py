"""Results on standard output."""

import json
from collections.abc import Mapping
from typing import Any

from forerec.training.display import printable


def show(result: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(result), flush=True)
        return
    width = max(map(len, result))
    for key, value in result.items():
        print(printable(f"{key:<{width}}  {_text(value)}"), flush=True)


def _text(value: Any) -> str:
    match value:
        case float():
            return f"{value:.1e}" if 0 < abs(value) < 1e-3 else f"{value:.4f}"
        case int():
            return f"{value:,}"
        case list():
            return ", ".join(map(_text, value)) or "none"
        case None:
            return "undefined"
    return str(value)
