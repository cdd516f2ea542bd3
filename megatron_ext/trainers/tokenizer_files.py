"""Reads the ids of tokens from the files that transformers saves a tokenizer in."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from megatron_ext.storage.files import read_json, read_text

Files = dict[str, Path]  # by their usual names
TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
TOKENIZER_CONFIG = "tokenizer_config.json"


def _json_if_present(files: Files, name: str) -> dict[str, Any]:
    if name not in files:
        return {}
    return read_json(files[name])


def _tokens_in_tokenizer_json(path: Path) -> dict[str, int]:
    tokenizer = read_json(path)
    vocabulary = tokenizer.get("model", {}).get("vocab", {})
    if isinstance(vocabulary, dict):
        ids = dict(vocabulary)
    else:  # a Unigram model lists [token, score] in the order of the ids
        ids = {entry[0]: number for number, entry in enumerate(vocabulary)}
    for added in tokenizer.get("added_tokens", ()):
        ids[added["content"]] = added["id"]
    return ids


def _tokens_in_vocab_json(path: Path) -> dict[str, int]:
    return {token: number for token, number in read_json(path).items() if isinstance(number, int)}


def _tokens_in_vocab_txt(path: Path) -> dict[str, int]:
    lines = read_text(path).removesuffix("\n").split("\n")  # a token may be one of Unicode's other line breaks
    return {line.removesuffix("\r"): number for number, line in enumerate(lines)}


def _added_tokens(files: Files) -> dict[str, int]:
    """The ids of the tokens that were added after the tokenizer was trained."""
    tokens_by_id = _json_if_present(files, TOKENIZER_CONFIG).get("added_tokens_decoder", {})
    ids = _json_if_present(files, "added_tokens.json")
    for number, token in tokens_by_id.items():
        ids[token["content"]] = int(number)
    return ids


def tokens(files: Files) -> dict[str, int]:
    """Every token's id. Empty where the vocabulary is in a file that we do not read, such as SentencePiece's."""
    if "tokenizer.json" in files:
        ids = _tokens_in_tokenizer_json(files["tokenizer.json"])
    elif "vocab.json" in files:
        ids = _tokens_in_vocab_json(files["vocab.json"])
    elif "vocab.txt" in files:
        ids = _tokens_in_vocab_txt(files["vocab.txt"])
    else:
        return {}
    return ids | _added_tokens(files)


def size(files: Files) -> int:
    """How many ids there are. 0 if `tokens` knows none."""
    return max(tokens(files).values(), default=-1) + 1


def special_ids(files: Files) -> dict[str, int]:
    """The ids of the special tokens that the tokenizer names, by their keys in a config."""
    settings = {}
    for name in ("special_tokens_map.json", TOKENIZER_CONFIG):
        for key, value in _json_if_present(files, name).items():
            if value:
                settings[key] = value
    ids_by_token = tokens(files) or _added_tokens(files)
    ids = {}
    for key in TOKEN_IDS:
        token = settings.get(key.removesuffix("_id"))
        if isinstance(token, dict):
            token = token.get("content")
        if token in ids_by_token:
            ids[key] = ids_by_token[token]
    return ids
