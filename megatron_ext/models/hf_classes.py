"""Finds the class of transformers whose tensors these are, where the config is that of a larger or a related model."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from megatron_ext.core.geometry import Shape
from megatron_ext.models import hf_table, hf_ties
from megatron_ext.models.hf_config import Config
from megatron_ext.models.hf_table import ModelClass, Part

POOLER = "pooler"  # encoders under most heads have none
TEXT_MODEL = ("text_config",)  # the keys of the language model in a multimodal one


class Match(NamedTuple):
    """A class that some tensors fill."""

    model_class: ModelClass
    part: Part  # the model inside the config's, or that one itself, whose config it takes
    old_prefix: str  # of the names
    new_prefix: str = ""

    def named(self, name: str) -> str:
        """The class's name for a tensor."""
        if name.startswith(self.old_prefix):
            return self.new_prefix + name.removeprefix(self.old_prefix)
        return name

    def absent_sources(self, names: Collection[str]) -> dict[str, str]:
        """The weights that the class ties some of these to, and that are not among them. All by its own names."""
        own_names = set(map(self.named, names))
        ties = hf_ties.declared(Part("", (), self.model_class, {}), own_names)
        absent = {source: tied for tied, source in ties.items() if tied in own_names and source not in own_names}
        return {source: tied for source, tied in absent.items() if source.count(".") == 1}  # such as T5's shared.weight

    def is_filled_by(self, names: Collection[str]) -> bool:
        """Whether they have the class's modules, and no others."""
        modules = top_modules([*map(self.named, names), *self.absent_sources(names)])
        return modules | {POOLER} == {*self.model_class.modules, POOLER}


def top_modules(names: Collection[str]) -> set[str]:
    """The first parts of the names."""
    return {name.partition(".")[0] for name in names}


def _shared_prefixes(names: Collection[str]) -> Iterator[str]:
    """'', 'model.' and 'model.encoder.', if all names begin with the last."""
    prefix = ""
    yield prefix
    for module in min(names).split(".")[:-1]:
        prefix += f"{module}."
        if not all(name.startswith(prefix) for name in names):
            return
        yield prefix


def _classes_for(part: Part) -> list[ModelClass]:
    """Its own class first."""
    related = hf_table.classes_of({"model_type": part.model_class.model_type})
    return [part.model_class, *(other for other in related if other.name != part.model_class.name)]


def _candidates(parts: list[Part], names: Collection[str], stripped: Collection[str]) -> Iterator[Match]:
    for prefix in _shared_prefixes(names):
        places = [f".{before}.{prefix}".replace("..", ".") for before in ("", *stripped)]
        for part in reversed(parts):  # the whole comes last, since it fits under any prefix
            if not part.path or any(place.endswith(f".{part.path}.") for place in places):
                for model_class in _classes_for(part):
                    yield Match(model_class, part, prefix)
    for part in parts[1:]:  # the language model of a multimodal one, with the head that lies outside it
        causal = hf_table.class_of_kind(part.config, hf_table.CAUSAL)
        if causal and part.keys and any(name.startswith(f"{part.path}.") for name in names):
            yield Match(causal, part, f"{part.path}.", f"{causal.prefix}.")


def matches(config: Config, names: Collection[str], stripped: Collection[str] = ()) -> list[Match]:
    """The classes that the tensors fill, the likeliest first. `stripped` has prefixes that the names once had."""
    parts = [part for part in hf_table.parts(config) if part.keys is not None]
    modules = [prefix.strip(".") for prefix in stripped]
    return [match for match in _candidates(parts, names, modules) if match.is_filled_by(names)]


def text_model_matches(config: Config, names: Collection[str]) -> list[Match]:
    """The classes that the tensors fill, if a job has loaded only the language model of a multimodal one."""
    inner_parts = [part for part in hf_table.parts(config) if part.keys]
    starts = tuple(f"{part.path}." for part in inner_parts)
    text_model = next((part for part in inner_parts if part.keys == TEXT_MODEL), None)
    if text_model is None or any(name.startswith(starts) for name in names):
        return []
    candidates = [Match(model_class, text_model, "") for model_class in _classes_for(text_model)]
    return [match for match in candidates if match.is_filled_by(names)]


def config_for(match: Match, whole: Config) -> dict[str, Any]:
    """The config of the matching class, from that of the `whole`."""
    config = {**match.part.config, "architectures": [match.model_class.name]}
    if match.part.keys:
        config.setdefault("model_type", match.model_class.model_type)
    if match.new_prefix:
        config[hf_ties.TIE] = hf_ties.is_tying(hf_table.parts(whole)[0])
    return config


def labels_in_head(model_class: ModelClass, shapes: Mapping[str, Shape]) -> int | None:
    """How many labels the tensors have, if it is a class with labels."""
    for size in model_class.sizes:
        if size.keys == "id2label" and size.name in shapes:
            return shapes[size.name][size.axis]
    return None
