"""Tells from a module's own name whether it has weights. A save that leaves frozen weights out lists only that."""

from __future__ import annotations

import re
from collections.abc import Collection

_ALWAYS = re.compile(
    r"(q|k|v|o|qkv|out|gate|up|down|gate_up|c)_proj|query|key|value|query_key_value|dense\w*|fc\d|experts"
    r"|embed_tokens|word_embeddings|lm_head|(pre_)?classifier|score"
)
_NEVER = re.compile(r".*(act|drop|rotary|rope|pool|elu|softmax|sigmoid|tanh|loss|pad|identity|fold|flatten).*")
_NORM = re.compile(r".*(norm|ln|bn).*", re.IGNORECASE)  # some have no weights, such as OLMo's
# Some models have nn.Identity under such a name in one block, and a layer with weights in the next.
_MAY_BE_IDENTITY = re.compile(r"\d+|proj|adapter|.*(norm|ln|bn|shortcut|skip|sample|residual|res_conv|project|scale).*")


def may_be_identity(name: str) -> bool:
    """Whether a module of this name may lack the weights that its like in another block has."""
    return _MAY_BE_IDENTITY.fullmatch(name) is not None


def has_weights(name: str, unplaced: Collection[str]) -> bool:
    """Whether a module of this name had weights, though neither the save nor the base has any for it.

    `unplaced` are the names of the base's modules that found no place in the model. One of them may be this module.
    """
    if _ALWAYS.fullmatch(name):
        return True
    if _NORM.fullmatch(name):
        return any(_NORM.fullmatch(other) for other in unplaced)
    return bool(unplaced) and not _NEVER.fullmatch(name) and not may_be_identity(name)
