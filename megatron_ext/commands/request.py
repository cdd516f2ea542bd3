"""The text that tells whether a command may continue a stopped run.

It must differ whenever the output would. And it is the same however the request was spelt: on the command line or in
Python, with a default given or left out, with a string or a list of one. The engine compares the source's files itself.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megatron_ext import __version__
from megatron_ext.core import losses
from megatron_ext.engine import run
from megatron_ext.models import given_settings
from megatron_ext.options import PathLike, keywords
from megatron_ext.options.declaration import Option
from megatron_ext.storage import folders
from megatron_ext.storage.remote import as_path


def _place(given: PathLike) -> str:
    """Where a path leads or, if nowhere, the name on the hub that it is."""
    if folders.exists(as_path(given)):
        return str(folders.real_path(as_path(given)))
    return os.fspath(given)


def _canonical(option: Option, value: Any) -> object:
    """One form for all the ways to give a value."""
    if option.keyword == "rules":  # the file may have been changed since the run stopped
        return run.files_digest([Path(value)])
    if option.keyword == "args":
        return sorted(given_settings.parsed(value).items())
    if option.keyword == "accept_loss":
        return sorted(name.value for name in losses.accepted_names(value))
    if option.takes.is_path:
        return _place(value)
    if option.takes.canonical:
        return option.takes.canonical(value)
    return value


def text(command: str, options: Mapping[str, Any]) -> str:
    """All that decides the output, besides the source's files. `options` must hold the defaults too."""
    deciding = {}
    for keyword in sorted(options):
        option = keywords.by_keyword()[keyword]
        if not option.is_in_request or options[keyword] is None:
            continue
        value = _canonical(option, options[keyword])
        if value is not False and value != []:  # like None, they ask for nothing. 0 is a value
            deciding[keyword] = value
    return repr((__version__, command, deciding))
