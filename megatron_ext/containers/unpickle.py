"""Reads a pickle as data. Nothing is imported or called, and time and memory are bounded."""

from __future__ import annotations

import pickle
import struct
import sys
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any

from megatron_ext.containers.records import Global, Record, walk
from megatron_ext.containers.torch_objects import SET, reduce
from megatron_ext.core import limits
from megatron_ext.core.errors import MalformedError

_NAMES = {value[0]: name for name, value in vars(pickle).items() if isinstance(value, bytes) and len(value) == 1}
_OP = [sys.intern(_NAMES.get(code, f"0x{code:02x}")) for code in range(256)]
_INDEX = struct.Struct("<I")
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_NUMBERS = {"BININT2": struct.Struct("<H"), "BININT": struct.Struct("<i"), "BINFLOAT": struct.Struct(">d")}
_TUPLES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_SKIPPED = {"PROTO": 1, "FRAME": 8}
_KEY_ITEMS = 64


def _text(raw: bytes) -> str:
    return raw.decode("utf-8", "surrogatepass")


def _integer(raw: bytes) -> int:
    if len(raw) > 1024:
        raise MalformedError("an integer is longer than 1024 bytes")
    return int.from_bytes(raw, "little", signed=True)


# Operations followed by a length of so many bytes, and then the value.
_COUNTED: dict[str, tuple[int, Callable[[bytes], Any]]] = {
    "SHORT_BINUNICODE": (1, _text),
    "BINUNICODE": (4, _text),
    "BINUNICODE8": (8, _text),
    "SHORT_BINSTRING": (1, _text),
    "BINSTRING": (4, _text),
    "SHORT_BINBYTES": (1, bytes),
    "BINBYTES": (4, bytes),
    "BINBYTES8": (8, bytes),
    "BYTEARRAY8": (8, lambda raw: Record(Global("__builtin__", "bytearray"), (raw,))),
    "LONG1": (1, _integer),
    "LONG4": (4, _integer),
}


def _check_key(key: Any) -> None:
    """Hashing a tuple visits every path in it, and a few bytes of pickle can make billions of paths."""
    pending, count = [key], 0
    while pending:
        item = pending.pop()
        count += 1
        if count > _KEY_ITEMS or (isinstance(item, int) and item.bit_length() > 64):
            raise MalformedError("a dictionary key is too large")
        if isinstance(item, tuple):
            pending.extend(item[: _KEY_ITEMS + 1])


def _set_items(target: Any, items: list[Any]) -> None:
    if len(items) % 2 or not isinstance(target, (dict, Record)):
        raise MalformedError("keys and values do not match up")
    entries = target.entries if isinstance(target, Record) else target
    for key, value in zip(items[::2], items[1::2]):
        if not isinstance(key, str):
            _check_key(key)
        entries[key] = value


def _build(target: Any, state: Any) -> None:
    if isinstance(target, Record):
        target.state = state
    elif isinstance(target, OrderedDict) and isinstance(state, dict) and len(state) <= _KEY_ITEMS:
        if any(not isinstance(key, str) or hasattr(OrderedDict, key) for key in state):
            raise MalformedError("a dictionary's attribute would hide one of its methods")
        vars(target).update(state)
    else:
        raise MalformedError("state is given to an object that takes none")


def _typed(value: Any, kind: type[Any]) -> Any:
    if not isinstance(value, kind):
        raise MalformedError(f"expected a {kind.__name__}, found a {type(value).__name__}")
    return value


class _Machine:
    def __init__(self, read: Callable[[int], bytes], persistent: Callable[[Any], Any]) -> None:
        self.read, self.persistent = read, persistent
        self.budget = limits.PICKLE_BYTES
        self.stack: list[Any] = []
        self.outer: list[list[Any]] = []
        self.memo: dict[int, Any] = {}
        self.decoded: dict[int, tuple[str, Any]] = {}

    def spend(self, count: int) -> None:
        self.budget -= count
        if self.budget < 0:
            raise MalformedError(f"the pickle is over the limit of {limits.PICKLE_BYTES >> 20} MiB")

    def take(self, count: int) -> bytes:
        self.spend(count)
        raw = self.read(count)
        if len(raw) != count:
            raise MalformedError("the pickle ends early")
        return raw

    def line(self) -> str:
        raw = b"".join(islice(iter(partial(self.read, 1), b"\n"), 1025))
        if len(raw) > 1024:
            raise MalformedError("a name is longer than 1024 bytes")
        self.spend(len(raw) + 1)
        return raw.decode()

    def since_mark(self) -> list[Any]:
        items, self.stack = self.stack, self.outer.pop()
        return items

    def call(self, maker: Any, args: tuple[Any, ...]) -> Any:
        # Bytes are pickled as a call on a string. One long string, used again and again, is decoded once.
        if len(args) == 2 and isinstance(args[0], str) and len(args[0]) > 256:
            known = self.decoded.get(id(args[0]))
            if known is not None and maker == Global("_codecs", "encode") and args[1] == "latin1":
                return known[1]
            result = reduce(maker, args)
            if isinstance(result, bytes):
                self.decoded[id(args[0])] = (args[0], result)
            return result
        return reduce(maker, args)

    def run(self) -> Any:
        read, memo = self.read, self.memo
        for _ in range(limits.PICKLE_OPERATIONS):
            op, stack = _OP[read(1)[0]], self.stack
            if op == "BININT1":  # the commonest first
                stack.append(read(1)[0])
            elif op == "BINGET":
                stack.append(memo[read(1)[0]])
            elif op == "BINPUT":
                memo[read(1)[0]] = stack[-1]
            elif op == "LONG_BINPUT":
                memo[_INDEX.unpack(read(4))[0]] = stack[-1]
            elif op == "LONG_BINGET":
                stack.append(memo[_INDEX.unpack(read(4))[0]])
            elif op in _NUMBERS:
                stack.append(_NUMBERS[op].unpack(read(_NUMBERS[op].size))[0])
            elif op in _COUNTED:
                width, convert = _COUNTED[op]
                stack.append(convert(self.take(int.from_bytes(self.take(width), "little"))))
            elif op in _CONSTANTS:
                stack.append(_CONSTANTS[op])
            elif op in _TUPLES:
                stack.append(tuple([stack.pop() for _ in range(_TUPLES[op])][::-1]))
            elif op == "STOP":
                return stack.pop()
            else:
                self.structure(op, stack)
        raise MalformedError(f"the pickle is over the limit of {limits.PICKLE_OPERATIONS} operations")

    def structure(self, op: str, stack: list[Any]) -> None:
        if op == "MARK":
            self.outer.append(stack)
            self.stack = []
            if len(self.outer) > 2 * limits.NESTING:
                raise MalformedError(f"objects are nested over the limit of {limits.NESTING} levels")
        elif op == "TUPLE":
            items = self.since_mark()
            self.stack.append(tuple(items))
        elif op == "REDUCE":
            args = _typed(stack.pop(), tuple)
            stack[-1] = self.call(stack[-1], args)
        elif op == "BINPERSID":
            stack[-1] = self.persistent(stack[-1])
        elif op == "EMPTY_DICT":
            stack.append({})
        elif op == "EMPTY_LIST":
            stack.append([])
        elif op in ("SETITEM", "SETITEMS"):
            items = [stack.pop(), stack.pop()][::-1] if op == "SETITEM" else self.since_mark()
            _set_items(self.stack[-1], items)
        elif op in ("APPEND", "APPENDS"):
            items = [stack.pop()] if op == "APPEND" else self.since_mark()
            target = self.stack[-1]
            _typed(target.items if isinstance(target, Record) else target, list).extend(items)
        elif op == "GLOBAL":
            stack.append(Global(self.line(), self.line()))
        elif op == "STACK_GLOBAL":
            name, module = _typed(stack.pop(), str), _typed(stack.pop(), str)
            if "\n" in module + name or len(module + name) > 1024:
                raise MalformedError("a class has an impossible name")
            stack.append(Global(module, name))
        elif op == "NEWOBJ":
            args = _typed(stack.pop(), tuple)
            stack[-1] = Record(stack[-1], args, new=True)
        elif op == "NEWOBJ_EX":
            keywords, args = stack.pop(), stack.pop()
            stack[-1] = Record(Global("copyreg", "__newobj_ex__"), (stack[-1], args, keywords))
        elif op == "BUILD":
            state = stack.pop()
            _build(stack[-1], state)
        elif op == "MEMOIZE":
            self.memo[len(self.memo)] = stack[-1]
        elif op == "EMPTY_SET":
            stack.append(Record(SET, ([],)))
        elif op == "ADDITEMS":
            items = self.since_mark()
            _typed(_typed(self.stack[-1], Record).args[0], list).extend(items)
        elif op == "FROZENSET":
            items = self.since_mark()
            self.stack.append(Record(Global("__builtin__", "frozenset"), (items,)))
        elif op == "POP" and stack:
            stack.pop()
        elif op in ("POP", "POP_MARK"):
            self.since_mark()
        elif op in _SKIPPED:
            self.take(_SKIPPED[op])
        else:
            raise MalformedError(f"pickle operation {op} is not one that torch.save writes")


def load(read: Callable[[int], bytes], persistent: Callable[[Any], Any]) -> Any:
    """One pickle from `read`, which is left just after it. `persistent` resolves storage ids."""
    try:
        root = _Machine(read, persistent).run()
    except (IndexError, KeyError, TypeError, UnicodeError, struct.error) as error:
        raise MalformedError(f"the pickle is corrupt ({type(error).__name__})") from error
    if any(depth > limits.NESTING for _, depth in walk(root)):
        raise MalformedError(f"objects are nested over the limit of {limits.NESTING} levels")
    return root
