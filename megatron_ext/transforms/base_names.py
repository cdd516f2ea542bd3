"""Gives a base model's tensors the names that they had in the job.

Two things lie between: transformers converts the names on disk as it loads them, each release in its own way, and
wrappers such as PEFT's add to them. A save lists its modules, so the form counts in which most of them find weights.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from megatron_ext.core.errors import CheckpointError, some
from megatron_ext.core.tensors import Tensor
from megatron_ext.models import hf_classes, hf_disk_names, hf_table, hf_ties
from megatron_ext.models.derived import is_derived
from megatron_ext.models.hf_config import Config
from megatron_ext.models.hf_rules import Rules

# What torch and PEFT put between a module's name and its tensors.
_WRAPPER = re.compile(r"_orig_mod|_\w+_wrapped_module|base_layer|original_module|token_adapter")


def module_of(name: str) -> str:
    """The module that holds a tensor, or another module."""
    return name.rpartition(".")[0]


def unwrapped(name: str) -> str:
    """A name without the wrappers inside it."""
    return ".".join(part for part in name.split(".") if not _WRAPPER.fullmatch(part))


class JobModules:
    """The modules of the job's model, as far as its save tells."""

    def __init__(self, modules: Iterable[str]) -> None:
        self._innermost: dict[str, str] = {}  # by the unwrapped name: the module that holds the tensors
        for module in modules:
            while module:
                plain = unwrapped(module)
                self._innermost[plain] = max(self._innermost.get(plain, ""), module, key=len)
                module = module_of(module)

    def __iter__(self) -> Iterator[str]:
        return iter(self._innermost)

    def has_module_for(self, name: str) -> bool:
        """Whether a tensor's module is among them, with wrappers or without."""
        return unwrapped(module_of(name)) in self._innermost

    def wrapped(self, name: str) -> str:
        """An unwrapped name as the job has it."""
        if name in self._innermost or not name:
            return self._innermost.get(name, name)
        parent, _, leaf = name.rpartition(".")
        return f"{self.wrapped(parent)}.{leaf}".removeprefix(".")


class Fitted(NamedTuple):
    """A base model under the job's names."""

    tensors: dict[str, Tensor]  # all of them, even those for which the job has no module
    ties: dict[str, str]  # the source of each weight that its config ties
    prefix: str  # what the job has before the base's names


class _Form(NamedTuple):
    """One way in which a job may have loaded the base."""

    tensors: Mapping[str, Tensor]
    ties: Mapping[str, str]
    inner_model: str = ""  # the path of the one part that it may have loaded
    has_head: bool = False  # whether that part is a language model, which the job may hold beside the base's head


def _best_prefixes(modules: JobModules, names: Iterable[str]) -> list[str]:
    """What a wrapper (PEFT, Lightning) may have put before these names: the prefixes under which most modules match."""
    base_modules = {module_of(name) for name in names}
    votes: Counter[str] = Counter()
    for module in modules:
        prefix = ""
        for part in module.split("."):
            if module[len(prefix) :] in base_modules:
                votes[prefix] += 1
            prefix += f"{part}."
    most_votes = max(votes.values(), default=0)
    best = sorted(prefix for prefix, count in votes.items() if count == most_votes)
    if not best or "" in best:
        return [""]
    return best


def _fitted(form: _Form, prefix: str, modules: JobModules, older_names: Mapping[str, str]) -> Fitted:
    def in_job(name: str) -> str:
        module, _, leaf = name.removeprefix(f"{form.inner_model}.").rpartition(".")
        head = f"{module_of(prefix.removesuffix('.'))}.{name}".removeprefix(".")
        if form.has_head and name == hf_ties.HEAD and modules.has_module_for(head):
            return modules.wrapped(head)
        return modules.wrapped(f"{prefix}{older_names.get(module, module)}".removesuffix(".")) + f".{leaf}"

    tensors = {in_job(name).removeprefix("."): tensor for name, tensor in form.tensors.items()}
    ties = {in_job(tied): in_job(source) for tied, source in form.ties.items()}
    return Fitted(tensors, ties, prefix)


def _older_names(modules: JobModules, prefix: str, config: Config) -> dict[str, str]:
    """The job's modules by transformers 5's names for them, where the job's release had others."""
    parts = hf_table.parts(config)
    if not parts:
        return {}
    rules = Rules(parts)
    own_names = {module.removeprefix(prefix) for module in modules if module.startswith(prefix)}
    older_names = {module_of(rules.loaded(f"{name}.weight")): name for name in sorted(own_names)}
    return {new: old for new, old in older_names.items() if new not in own_names}


def _candidates(on_disk: _Form, in_memory: _Form | None, config: Config, modules: JobModules) -> Iterator[Fitted]:
    """The whole model in each form, under each likely prefix."""
    prefixes = _best_prefixes(modules, on_disk.tensors)
    if in_memory:
        for prefix in dict.fromkeys(_best_prefixes(modules, in_memory.tensors) + prefixes):
            yield _fitted(in_memory, prefix, modules, _older_names(modules, prefix, config))
    for prefix in prefixes:
        yield _fitted(on_disk, prefix, modules, {})


def _inner_candidates(forms: Iterable[_Form], config: Config, modules: JobModules) -> Iterator[Fitted]:
    """Each model inside the base, such as the backbone that AutoModel loads from a language model's files."""
    for form in forms:
        for part in hf_table.parts(config)[1:]:
            inner_form = form._replace(inner_model=part.path, has_head=part.keys == hf_classes.TEXT_MODEL)
            if inner_form.has_head and not hf_ties.is_tying(part):  # loaded alone, it goes by its own config
                ties = {tied: source for tied, source in form.ties.items() if tied != hf_ties.HEAD}
                inner_form = inner_form._replace(ties=ties)
            start = f"{part.path}."
            inside = [name.removeprefix(start) for name in form.tensors if name.startswith(start)]
            for prefix in _best_prefixes(modules, inside):
                yield _fitted(inner_form, prefix, modules, {})


def _placed(candidate: Fitted, modules: JobModules) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in candidate.tensors.items() if modules.has_module_for(name)}


def _score(candidate: Fitted, modules: JobModules) -> int:
    """How many of the job's modules get weights."""
    return len({module_of(name) for name in _placed(candidate, modules)})


def _best(candidates: Collection[Fitted], modules: JobModules) -> Fitted:
    """The first of those that fit best. They must not put one tensor into two places."""
    scores = [_score(candidate, modules) for candidate in candidates]
    best = [candidate for candidate, score in zip(candidates, scores) if score == max(scores)]
    names = {module_of(name) for name in _placed(best[0], modules)}
    rivals = [other for other in best if {module_of(name) for name in _placed(other, modules)} != names]
    if rivals:
        prefixes = dict.fromkeys(candidate.prefix for candidate in (best[0], *rivals))
        raise CheckpointError(
            f"The base model fits equally under {some(prefixes)}. Save it with the run's names or, with --merge-lora, "
            "leave the other models out with --drop."
        )
    return best[0]


def _is_all_placed(candidate: Fitted, modules: JobModules) -> bool:
    return all(modules.has_module_for(name) or is_derived(name) for name in candidate.tensors)


def _best_inner(forms: Iterable[_Form], whole: Fitted, config: Config, modules: JobModules) -> Fitted:
    """A model inside the base if that fits better than the `whole`."""
    better = []
    for candidate in _inner_candidates(forms, config, modules):
        if _score(candidate, modules) > _score(whole, modules):
            better.append(candidate)
    if not better:
        return whole
    best = _best(better, modules)
    for other in better:
        placed, others = _placed(best, modules), _placed(other, modules)
        if placed.keys() == others.keys() and any(placed[name] is not others[name] for name in placed):
            raise CheckpointError("Several models inside the base fit alike. Give the one that the run used.")
    return best


def fitted(base: Mapping[str, Tensor], config: Config, modules: JobModules) -> Fitted:
    """The tensors of the base's files under the job's names. `config` is the base's, or empty."""
    tensors = {unwrapped(name): tensor for name, tensor in base.items()}
    on_disk = _Form(tensors, hf_ties.ties(config, tensors))
    try:
        converted = hf_disk_names.in_memory(tensors, config)
    except CheckpointError:
        as_it_is = _best(list(_candidates(on_disk, None, config, modules)), modules)
        if _is_all_placed(as_it_is, modules):  # transformers 4 converted nothing
            return as_it_is
        raise
    in_memory = _Form(converted, hf_ties.ties(config, converted))
    whole = _best(list(_candidates(on_disk, in_memory, config, modules)), modules)
    if _is_all_placed(whole, modules):
        return whole
    return _best_inner((in_memory, on_disk), whole, config, modules)
