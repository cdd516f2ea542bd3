"""What transformers' model classes hold. tests/support/record_transformers.py records it in hf_table.json."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from megatron_ext.models.hf_config import Config
from megatron_ext.storage.files import read_own

BASE = "@base"  # the class that AutoModel takes
CAUSAL = "@causal"


class Size(NamedTuple):
    """A size that follows from the config."""

    name: str  # a tensor's, with '#' for each number. If it ends in '#', it is a list of modules
    axis: int  # 0 for a list
    keys: str  # the config's key, or several with '*' between them


@dataclass(frozen=True)
class ModelClass:
    """One class of transformers 5. All names are those in memory."""

    name: str
    model_type: str
    prefix: str  # where a model with a head holds its base model
    modules: tuple[str, ...]  # the first parts of its names. Empty if we could not build it
    ties: Mapping[str, str]  # patterns for the tied weights and their sources, if the config ties them
    sizes: tuple[Size, ...]
    # By path: the class of a model inside it, or its kind such as BASE; and the dotted keys of that one's config.
    inner: Mapping[str, tuple[str, str | None]]
    overridden: tuple[tuple[str, str], ...]  # an inner model's path, and keys that it sets anew for that one
    misread: tuple[str, ...]  # its names that the rules for loading would take for those on disk, with '#' for numbers
    flat: tuple[str, ...]  # the CLIP towers in it that never had a level of their own


class Part(NamedTuple):
    """A model, or one that lies inside it."""

    path: str  # in memory. Empty for the whole
    keys: tuple[str, ...] | None  # lead from the whole's config to its own. None if the model makes that one up
    model_class: ModelClass
    config: Config  # empty if it is made up, or left to the defaults

    def named(self, name: str) -> str:
        """The whole's name for one of this part's."""
        return f"{self.path}.{name}".removeprefix(".")


@cache
def facts() -> Mapping[str, Any]:
    """The table, as the file has it."""
    table: dict[str, Any] = json.loads(read_own(Path(__file__).with_suffix(".json")))
    return table


def type_facts(config: Config) -> Mapping[str, Any]:
    """What is known of the config's model_type. Empty if nothing is."""
    known: Mapping[str, Any] = facts()["types"].get(str(config.get("model_type")), {})
    return known


@cache
def _types_by_class() -> dict[str, str]:
    return {name: model_type for model_type, known in facts()["types"].items() for name in known["classes"]}


@cache
def class_named(name: str) -> ModelClass | None:
    """A class by its name, if transformers has it."""
    model_type = _types_by_class().get(name)
    if model_type is None:
        return None
    form = facts()["forms"][facts()["types"][model_type]["classes"][name]]
    return ModelClass(
        name,
        model_type,
        prefix=form.get("prefix", ""),
        modules=tuple(form.get("modules", "").split()),
        ties=form.get("ties", {}),
        sizes=tuple(Size(*facts()["sizes"][number]) for number in form.get("sizes", ())),
        inner={path: (kind, keys) for path, (kind, keys) in form.get("inner", {}).items()},
        overridden=tuple((path, keys) for path, keys in form.get("overridden", ())),
        misread=tuple(form.get("misread", ())),
        flat=tuple(form.get("flat", ())),
    )


def class_of_kind(config: Config, kind: str) -> ModelClass | None:
    """The class that an Auto class takes for this config: BASE, CAUSAL, '@seq2seq' or '@backbone'."""
    return class_named(type_facts(config).get(kind, ""))


def classes_of(config: Config) -> list[ModelClass]:
    """All classes of the config's model_type. The one that it names comes first."""
    names = config.get("architectures")
    known = type_facts(config)
    stated = [str(name).removeprefix("FSDP") for name in names[:1]] if isinstance(names, list) else []
    if not known:
        return []
    ordered = dict.fromkeys([*stated, known.get(CAUSAL, ""), known.get(BASE, ""), *known["classes"]])
    return [model_class for name in ordered if (model_class := class_named(name))]


def model_class(config: Config, names: Collection[str] = ()) -> ModelClass | None:
    """The class that the config names. If transformers has none of that name, the one that suits the `names` best."""
    candidates = classes_of(config)
    if not candidates or not names or [candidates[0].name] == config.get("architectures"):
        return next(iter(candidates), None)
    modules = {name.partition(".")[0] for name in names}
    return min(candidates, key=lambda candidate: len(modules.symmetric_difference(candidate.modules)))


def _nested(config: Config, keys: tuple[str, ...]) -> Config:
    for key in keys:
        inner = config.get(key)
        config = inner if isinstance(inner, Mapping) else {}
    return config


def _inner_class(recorded: str, config: Config) -> ModelClass | None:
    """`recorded` is a class, a kind, or both. With both, the config chooses if it names a type."""
    name, at, kind = recorded.partition("@")
    if at and config.get("model_type") and not config.get("auto_map"):
        return class_of_kind(config, at + kind) or (class_named(name) if type_facts(config) else None)
    return class_named(name)


def _with_inner_parts(part: Part) -> Iterator[Part]:
    yield part
    for path, (recorded, dotted_keys) in part.model_class.inner.items():
        keys = None
        config: Config = {}
        if dotted_keys is not None and part.keys is not None:
            own_keys = tuple(dotted_keys.split(".")) if dotted_keys else ()
            keys = (*part.keys, *own_keys)
            config = _nested(part.config, own_keys)
        chooser = {"model_type": part.model_class.model_type} if dotted_keys == "" else config
        if inner_class := _inner_class(recorded, chooser):
            yield from _with_inner_parts(Part(part.named(path), keys, inner_class, config))


def parts(config: Config, names: Collection[str] = ()) -> list[Part]:
    """The config's model and then all that lie in it, each before its own. Empty if we do not know the model."""
    whole = model_class(config, names)
    if whole is None:
        return []
    return list(_with_inner_parts(Part("", (), whole, config)))
