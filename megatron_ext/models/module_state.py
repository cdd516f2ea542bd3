"""Entries of a state_dict that are neither parameters nor buffers, and that only their own module can read."""

from __future__ import annotations

import re
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any

_EXTRA_STATE = r"(.*\.)?_extra_state(\..*)?"  # torch's get_extra_state
_BITSANDBYTES = r".*\.(weight\.((nested_)?(absmax|quant_map)|quant_state\..*)|SCB|weight_format)"
_INSIDE = re.compile(r"(?P<entry>(.*?\.)?_extra_state)\.(?P<keys>.*)")
_ENTRY = re.compile(f"{_EXTRA_STATE}|{_BITSANDBYTES}")


def is_module_state(name: str) -> bool:
    """Whether a state_dict's key is that of such an entry.

    It stays whole in every ZeRO stage, and DeepSpeed does not list it among the buffers.
    """
    return _ENTRY.fullmatch(name) is not None


def packed(names: Iterable[str]) -> set[str]:
    """The tensors whose bytes must stay as they are: module state, and the 4-bit weights that it describes."""
    module_state = {name for name in names if is_module_state(name)}
    quantised_weights = set()
    for name in module_state:
        if ".quant_state." in name:
            quantised_weights.add(name.partition(".quant_state.")[0])
    return module_state | quantised_weights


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
