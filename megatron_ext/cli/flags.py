"""Makes Typer's flags from the options' declarations, and keyword arguments from what was typed."""

import inspect
from collections.abc import Callable, Mapping
from inspect import Parameter
from typing import Any, TypeVar

import typer

from megatron_ext.options.declaration import COMMAND, PANELS, Flag, Option, declared_in

Command = TypeVar("Command", bound=Callable[..., Any])


def _parameter_name(flag: Flag) -> str:
    """The name under which Typer passes a flag's value."""
    return flag.name.removeprefix("--").replace("-", "_")


def _metavar(option: Option, flag: Flag) -> str | None:
    """What stands for the value in --help. None leaves that to Typer."""
    takes = flag.takes or option.takes
    if flag.metavar:
        return flag.metavar
    if takes.metavar:
        return takes.metavar
    if option.choices:
        return "|".join(option.choices)
    return None


def _parameter(option: Option, flag: Flag) -> Parameter:
    """A flag in the form in which Typer looks for it in a function's signature."""
    takes = flag.takes or option.takes
    is_switch = takes.flag_type is bool
    typer_option = typer.Option(
        False if is_switch else option.default_text,
        flag.name,
        help=flag.help,
        metavar=_metavar(option, flag),
        rich_help_panel=None if flag.panel == COMMAND else flag.panel,
        show_default=option.default_text is not None,
        readable=False,  # turns off Typer's check that a path can be read: the command's own refusal says what to do
    )
    return Parameter(_parameter_name(flag), Parameter.KEYWORD_ONLY, default=typer_option, annotation=takes.flag_type)


def _parameters_by_panel(options_type: type) -> list[Parameter]:
    panels: dict[str, list[Parameter]] = {panel: [] for panel in PANELS}
    for option in declared_in(options_type):
        for flag in option.flags:
            panels[flag.panel].append(_parameter(option, flag))
    return [parameter for panel in panels.values() for parameter in panel]


def with_flags(options_type: type) -> Callable[[Command], Command]:
    """Gives a command that takes `**given` the flags that the TypedDict `options_type` declares.

    In --help they come before the command's own keyword-only parameters.
    """

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        written = signature.parameters.values()
        before = [parameter for parameter in written if parameter.kind == Parameter.POSITIONAL_OR_KEYWORD]
        after = [parameter for parameter in written if parameter.kind == Parameter.KEYWORD_ONLY]
        parameters = [*before, *_parameters_by_panel(options_type), *after]

        command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate


def _keyword_value(option: Option, flag: Flag, given_value: Any) -> Any:
    takes = flag.takes or option.takes
    if flag.turns_off:
        return False
    if takes.parse:
        return takes.parse(given_value, flag.name)
    return given_value


def keywords(given: Mapping[str, Any], options_type: type) -> dict[str, Any]:
    """The Python API's keyword arguments for the flags that were given, or whose default --help shows."""
    arguments = {}
    for option in declared_in(options_type):
        for flag in option.flags:
            given_value = given.get(_parameter_name(flag))
            if given_value is not None and given_value is not False:  # 0 is a value
                arguments[option.keyword] = _keyword_value(option, flag, given_value)
    return arguments
