"""Holds what callers pass against the options' declarations."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar, cast

from megatron_ext.core.errors import CheckpointError, choices
from megatron_ext.options import ConvertOptions, PathLike, WriteOptions, declaration, keywords, values
from megatron_ext.storage import remote

Options = TypeVar("Options", bound=Mapping[str, Any])

_REMOTE = re.compile(r"[A-Za-z][\w+.@-]*:(/|$)")  # one slash, since Path turns s3://bucket into s3:/bucket


def check(given: Mapping[str, Any]) -> None:
    """Refuses a keyword argument of the wrong type. Its range is checked where it is used."""
    for keyword, value in given.items():
        option = keywords.by_keyword().get(keyword)
        if option is None:
            continue
        takes = option.takes
        if value is None and takes.may_be_none:
            continue
        if takes.accepts and not takes.accepts(value):
            instead = "" if keyword == "storage_options" else f", not {value!r}"  # those may be secret
            raise CheckpointError(f"{keyword} takes {takes.description}{instead}.")


def check_choice(keyword: str, word: object) -> None:
    """Refuses a word that is not among those which the option declares."""
    option = keywords.by_keyword()[keyword]
    if word not in option.choices:
        raise CheckpointError(f"{option.flags[0].name} takes {choices(option.choices)}, not {word}.")


def _tidied_value(keyword: str, value: Any) -> Any:
    tidy = keywords.by_keyword()[keyword].takes.tidy
    if tidy is None or value is None:
        return value
    return tidy(value)


def tidied(given: Options) -> Options:
    """The options in their proper spelling, and checked."""
    options = {keyword: _tidied_value(keyword, value) for keyword, value in given.items()}
    check(options)
    return cast(Options, options)


def with_defaults(given: Options, kind: type[Options]) -> Options:
    """A command's options, checked, and with every key of the TypedDict `kind`."""
    declaration.check(given, kind)
    defaults = {option.keyword: option.default for option in declaration.declared_in(kind)}
    options = defaults | {keyword: value for keyword, value in tidied(given).items() if value is not None}
    return cast(Options, options)


def refuse_unused(options: Mapping[str, Any], taken: Collection[str], target: str) -> None:
    """Refuses an option that describes another kind of job than the `target`, which would be passed over."""
    for option in declaration.declared_in(ConvertOptions):
        is_for_any_target = option.keyword == "to" or option.keyword in WriteOptions.__annotations__
        is_given = options.get(option.keyword, option.default) != option.default
        if is_given and not is_for_any_target and option.keyword not in taken:
            flag = option.flags[0].name
            raise CheckpointError(f"{flag} does not apply to {target}. Leave it out, or choose another 'convert --to'.")


def source_path(given: PathLike, options: Mapping[str, Any]) -> Path:
    """A path or a URL to read from."""
    if not isinstance(given, (str, os.PathLike)):
        raise CheckpointError(f"A checkpoint is given by its path, not as {given!r}.")
    return remote.connected(values.with_home_expanded(given), options.get("storage_options"))


def target_path(given: PathLike, options: Mapping[str, Any]) -> Path:
    """A path or a URL to write to."""
    if values.is_path(given) and remote.is_url(given):
        return remote.connected(given, options.get("storage_options"))
    return local_path(given, "DST")


def local_path(given: PathLike, name: str) -> Path:
    """A path to write to, with ~ expanded as a shell would have done. Refusals call it `name`."""
    if not values.is_path(given) or "\0" in os.fspath(given):
        raise CheckpointError(f"{name} takes a path, not {given!r}.")
    if _REMOTE.match(os.fspath(given)):
        raise CheckpointError(
            f"{name} is a URL or on another host, which cannot be written from here. "
            "Write to a folder, and copy that. For a local folder of this name, give its absolute path."
        )
    try:
        return Path(given).expanduser()
    except RuntimeError as error:
        raise CheckpointError(f"{name} '{given}' begins with no known user's home. Give an absolute path.") from error
