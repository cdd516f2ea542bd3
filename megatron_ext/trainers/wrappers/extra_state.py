"""What a module's get_extra_state gives. Readers name each value inside it, and the module wants it in one piece."""

from __future__ import annotations

import re
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

_INSIDE = re.compile(r"(?P<entry>(.*?\.)?_extra_state)\.(?P<keys>.*)")


def nested(entries: Mapping[str, Any]) -> OrderedDict[str, Any]:
    """The state_dict of these entries, with a dict again for each extra state that was one."""
    state_dict: OrderedDict[str, Any] = OrderedDict()
    for name, value in entries.items():
        match = _INSIDE.fullmatch(name)
        *parents, last = (match["entry"], *match["keys"].split(".")) if match else (name,)
        branch = state_dict
        for key in parents:
            branch = branch.setdefault(key, {})
        branch[last] = value
    return state_dict
