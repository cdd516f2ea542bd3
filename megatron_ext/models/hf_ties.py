"""Which of a transformers model's weights are one tensor, by their names in memory."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from itertools import cycle

from megatron_ext.models import hf_table
from megatron_ext.models.hf_config import Config
from megatron_ext.models.hf_table import Part

HEAD = "lm_head.weight"
TIE = "tie_word_embeddings"
SCALES_OUTPUT = "scale_decoder_outputs"
_PLAIN_NAME = re.compile(r"[\w.]+\.(weight|bias)")
_T5_FAMILY = ("t5", "mt5", "umt5", "longt5", "pop2piano")


def always_shares(part: Part) -> bool:
    """Whether its stacks share one embedding whatever the config says, which then speaks only of the head."""
    return part.model_class.model_type in _T5_FAMILY


def is_tying(part: Part, names: Collection[str] = ()) -> bool:
    """Whether a part's config ties its embeddings. transformers 4 kept that in the config of the language model.

    Where only that one ties, some classes follow it and some do not. Then a head among the `names` is its own.
    """
    config = part.config
    if always_shares(part):  # version 5 always writes the flag as true
        return part.model_class.model_type != "mt5" and bool(config.get(SCALES_OUTPUT, config.get(TIE, True)))
    text_config = config.get("text_config") or {}
    if config.get(TIE):
        return True
    if TIE in config and (not text_config or any(name in names for name in declared(part))):
        return False
    if TIE in text_config:
        return bool(text_config[TIE])
    own_type = {} if TIE in config else {"model_type": part.model_class.model_type}
    return any(hf_table.type_facts(each).get("tied") for each in (own_type, text_config))


def declared(part: Part, names: Collection[str] = ()) -> dict[str, str]:
    """The source of each weight that a part ties if its config says so. Whole modules are found among the `names`."""
    ties = {}
    for tied, source in part.model_class.ties.items():
        if _PLAIN_NAME.fullmatch(tied) and _PLAIN_NAME.fullmatch(source):
            ties[part.named(tied)] = part.named(source)
            continue
        start = re.escape(part.named(""))
        tied_names = sorted(name for name in names if re.match(f"{start}(?:{tied})", name))
        sources = sorted(name for name in names if re.match(f"{start}(?:{source})", name))
        if sources and len(tied_names) % len(sources) == 0:
            ties.update(zip(tied_names, cycle(sources)))
    return {name: source for name, source in ties.items() if name != source}


def resolved(ties: Mapping[str, str]) -> dict[str, str]:
    """With each chain of ties followed to its end."""
    sources = {}
    for name, source in ties.items():
        passed = {name}
        while source in ties and source not in passed:
            passed.add(source)
            source = ties[source]
        if source != name:
            sources[name] = source
    return sources


def ties(config: Config, names: Collection[str] = ()) -> dict[str, str]:
    """The source of each weight that this config ties. A source is itself tied to nothing.

    Ties between whole modules, as detectors have them, are found only among the `names`.
    """
    sources: dict[str, str] = {}
    for part in hf_table.parts(config, names):
        own = declared(part, names)
        if is_tying(part, names):
            sources |= own
        elif always_shares(part):
            sources |= {name: source for name, source in own.items() if not name.endswith(HEAD)}
    return resolved(sources)
