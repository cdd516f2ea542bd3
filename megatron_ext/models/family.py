"""The terms in which a file of families/ describes a transformers model. It serves import and export alike."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from megatron_ext.core.architecture import Architecture, Limits
from megatron_ext.models import roles
from megatron_ext.models.roles import Parts, Role


@dataclass(frozen=True)
class TensorSpec:
    """One row of a family: a transformers module, and its role. The role says its shape and how it splits."""

    role: Role
    name: str  # without the family's prefix. {} stands for the layer's number, and a second for the expert's
    part: str | None = None  # the one part of the role that it holds. None for all, in the role's order
    by_head: bool = False  # the parts alternate head by head
    transposed: bool = False  # the weight is [inputs, outputs], as in a Conv1D
    other_names: tuple[str, ...] = ()  # for the head: what other releases of transformers call it


class ConfigKey(NamedTuple):
    """A key of config.json, and what transformers takes if it is left out."""

    name: str
    default: Any


class SlidingWindow(NamedTuple):
    """transformers' defaults for use_sliding_window and sliding_window, and what the window means."""

    is_used: bool = True
    tokens: int | None = None
    is_in_every_layer: bool = False  # only such a window is an Architecture's


@dataclass(frozen=True)
class Family:
    """All that we know of one model_type."""

    model_type: str
    model_class: str  # that of the causal language model
    prefix: str  # of the base model, which holds all but the head. Published files often leave it out
    rows: tuple[TensorSpec, ...]  # in the order in which the model registers its modules
    limits: Limits  # what it can express. A field's single value is also what an imported model has
    keys: Mapping[str, ConfigKey]  # by the Architecture field that each one sets
    trainer: str  # the one that import chooses by default, if it can run the model
    required_settings: Mapping[str, Any] = field(default_factory=dict)  # keys that, if given, must have these values
    older_keys: Mapping[str, str] = field(default_factory=dict)  # another spelling -> its name in `keys`
    derived_buffers: str | None = None  # a pattern for those that follow from the config, and so may be dropped
    dropout: Mapping[str, ConfigKey] = field(default_factory=dict)  # by the trainers' two names. One not listed is zero
    sliding_window: SlidingWindow = field(default_factory=SlidingWindow)
    rows_are_in_module_order: bool = True  # so that they tell whose an optimizer's numbered entries are
    is_published_with_code: bool = False  # of which transformers has since taken in its own copy

    def extended(
        self,
        model_type: str,
        model_class: str,
        *rows: TensorSpec,
        after: Role | None = None,
        without: Collection[Role] = (),
        limits: Limits | None = None,
        keys: Mapping[str, ConfigKey] | None = None,
        **others: Any,
    ) -> Family:
        """A family like this one, with further rows `after` a role's, and `without` its own rows for some roles.

        `limits` and `keys` are added to its own, and any `others` take the place of its fields.
        A field that `limits` holds to a single value is no longer read from the config, nor written to it.
        """
        limits = limits or {}
        fixed = {name for name, allowed in limits.items() if len(allowed) == 1}
        inherited_keys = {name: key for name, key in self.keys.items() if name not in fixed}
        place = self.rows.index(self.rows_for(after)[-1]) + 1 if after else len(self.rows)
        before, behind = (
            [row for row in own_rows if row.role not in without] for own_rows in (self.rows[:place], self.rows[place:])
        )
        return replace(
            self,
            model_type=model_type,
            model_class=model_class,
            rows=(*before, *rows, *behind),
            limits={**self.limits, **limits},
            keys={**inherited_keys, **(keys or {})},
            **others,
        )

    @property
    def roles(self) -> list[Role]:
        """The roles of its rows, each once, in the model's order."""
        return list(dict.fromkeys(row.role for row in self.rows))

    @property
    def has_experts(self) -> bool:
        """Then its rows have the names in its files. In memory, transformers 5 stacks the experts."""
        return roles.ROUTER in self.roles

    def rows_for(self, role: Role) -> list[TensorSpec]:
        """The modules that play a role. There are several if each holds one of its parts."""
        return [row for row in self.rows if row.role == role]

    def module_name(self, row: TensorSpec) -> str:
        """A row's whole name. Only the head lies outside the base model."""
        return row.name if row.role == roles.HEAD else self.prefix + row.name

    @property
    def embedding(self) -> str:
        """The name of the embedding's module, without the prefix."""
        return self.rows_for(roles.EMBEDDING)[0].name

    @property
    def heads(self) -> tuple[str, ...]:
        """The names that the head's module may have. The first is the one that we write."""
        (head,) = self.rows_for(roles.HEAD)
        return (head.name, *head.other_names)

    def shapes(self, architecture: Architecture) -> dict[str, Parts]:
        """The shapes of the parts of every tensor in such a model, by neutral name."""
        return roles.shapes(self.roles, architecture)
