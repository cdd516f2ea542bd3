"""What an option's declaration is made of, and how it is read back.

An option is a key of a TypedDict, whose type is annotated with all else that there is to say of it:

    max_shard_size: Annotated[int, SIZE, Default("5GB"), Flag(COMMAND, "How large a file may be.")]

It has one `Takes`, and may have a `Default`, any number of `Flag`s, and `NOT_IN_REQUEST`.
"""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, get_args, get_origin

# The panels of --help, in their order.
COMMAND = "Options"
TARGET = "Target"
SOURCE = "Source"
RUNNING = "Running"
PANELS = (COMMAND, TARGET, SOURCE, RUNNING)

# Leaves an option out of the text that identifies a stopped run, so that the run continues with another value of it.
# That is right only if it cannot change the output, or if its effect is recorded in another way.
NOT_IN_REQUEST = "not in request"


class Takes(NamedTuple):
    """A kind of value: how it is checked in Python, and how it is typed on the command line."""

    description: str = ""  # completes "tp takes ..."
    accepts: Callable[[Any], bool] | None = None  # None if the code that uses the value checks it
    tidy: Callable[[Any], Any] | None = None  # before the check: turns other usual spellings into the proper one
    may_be_none: bool = True
    default: Any = None
    canonical: Callable[[Any], object] | None = None  # gives one form to all spellings of a value
    is_path: bool = False

    flag_type: Any = str  # what the command line makes of the words. list[...] for a flag that may be repeated
    parse: Callable[[Any, str], object] | None = None  # from that and the flag's name to the keyword's value
    metavar: str | None = None


class Default(NamedTuple):
    """An option's value if it is not given. A string is read as if it were typed, and --help shows it."""

    value: Any


class Flag(NamedTuple):
    """An option's appearance on the command line. An option without one is for Python alone."""

    panel: str
    help: str | None = None
    name: str = ""  # by default the keyword, with dashes
    metavar: str | None = None  # by default that of the kind of value, or the words of the option's Literal
    turns_off: bool = False  # a switch that sets the keyword to False
    takes: Takes | None = None  # by default the option's own


class Option(NamedTuple):
    """One declaration, with its parts gathered."""

    keyword: str
    takes: Takes
    choices: tuple[str, ...]  # the words of its Literal, if it has one
    default: Any
    default_text: str | None  # the default as it would be typed
    flags: tuple[Flag, ...]
    is_in_request: bool


def _literal_words(value_type: Any) -> tuple[str, ...]:
    """The words of a Literal, which may be one side of a union."""
    for alternative in (value_type, *get_args(value_type)):
        if get_origin(alternative) is Literal:
            return get_args(alternative)
    return ()


def _option(keyword: str, annotation: Any) -> Option:
    value_type, *parts = get_args(annotation)
    (takes,) = [part for part in parts if isinstance(part, Takes)]
    usual_flag_name = "--" + keyword.replace("_", "-")

    default = takes.default
    flags = []
    for part in parts:
        if isinstance(part, Default):
            default = part.value
        elif isinstance(part, Flag):
            flags.append(part._replace(name=part.name or usual_flag_name))

    default_text = None
    if isinstance(default, str):
        default_text = default
        if takes.parse:
            default = takes.parse(default_text, usual_flag_name)

    return Option(
        keyword=keyword,
        takes=takes,
        choices=_literal_words(value_type),
        default=default,
        default_text=default_text,
        flags=tuple(flags),
        is_in_request=NOT_IN_REQUEST not in parts,
    )


def declared_in(kind: type) -> list[Option]:
    """The options of one of the TypedDicts, those of its bases first."""
    return [_option(keyword, annotation) for keyword, annotation in kind.__annotations__.items()]


def check(options: Mapping[str, Any], kind: type) -> None:
    """Raises TypeError, as Python would, for a keyword that the TypedDict `kind` does not declare."""
    unknown = sorted(set(options) - set(kind.__annotations__))
    if unknown:
        raise TypeError(f"unexpected keyword argument '{unknown[0]}'")
