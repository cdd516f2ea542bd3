"""Reads a pickle as data. Nothing is imported or called, and time and memory are bounded.

A pickle is a program for a stack machine. The standard library's pickletools describes each of its operations.
"""

from __future__ import annotations

import pickle
import struct
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

from megatron_ext.containers.records import Global, Record, walk
from megatron_ext.containers.torch_objects import ENCODE, SET, result_of_call
from megatron_ext.core import limits
from megatron_ext.core.errors import MalformedError

_MAX_KEY_ITEMS = 64
_MAX_ATTRIBUTES = 64  # of an OrderedDict
_MAX_NAME_BYTES = 1024
_MAX_INTEGER_BYTES = 1024
_LONG_TEXT = 256  # characters


def _operation_names() -> list[str]:
    """The name of each of the 256 codes, as the pickle module has it."""
    names = [f"0x{code:02x}" for code in range(256)]
    for name, value in vars(pickle).items():
        if isinstance(value, bytes) and len(value) == 1:
            names[value[0]] = name
    return names


def _text(raw: bytes) -> str:
    return raw.decode("utf-8", "surrogatepass")


def _integer(raw: bytes) -> int:
    if len(raw) > _MAX_INTEGER_BYTES:
        raise MalformedError(f"an integer is longer than {_MAX_INTEGER_BYTES} bytes")
    return int.from_bytes(raw, "little", signed=True)


def _bytearray(raw: bytes) -> Record:
    return Record(Global("__builtin__", "bytearray"), (raw,))


class _Counted(NamedTuple):
    """A value that is written after its length."""

    length_bytes: int
    decode: Callable[[bytes], Any]


_OPERATION_NAMES = _operation_names()
_MEMO_INDEX = struct.Struct("<I")
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_NUMBERS = {"BININT2": struct.Struct("<H"), "BININT": struct.Struct("<i"), "BINFLOAT": struct.Struct(">d")}
_TUPLE_LENGTHS = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_COUNTED = {
    "SHORT_BINUNICODE": _Counted(1, _text),
    "BINUNICODE": _Counted(4, _text),
    "BINUNICODE8": _Counted(8, _text),
    "SHORT_BINSTRING": _Counted(1, _text),
    "BINSTRING": _Counted(4, _text),
    "SHORT_BINBYTES": _Counted(1, bytes),
    "BINBYTES": _Counted(4, bytes),
    "BINBYTES8": _Counted(8, bytes),
    "BYTEARRAY8": _Counted(8, _bytearray),
    "LONG1": _Counted(1, _integer),
    "LONG4": _Counted(4, _integer),
}


def _check_key(key: Any) -> None:
    """Hashing a tuple visits every path in it, and a few bytes of pickle can make billions of paths."""
    pending = [key]
    visited = 0
    while pending:
        item = pending.pop()
        visited += 1
        if visited > _MAX_KEY_ITEMS or (isinstance(item, int) and item.bit_length() > 64):
            raise MalformedError("a dictionary key is too large")
        if isinstance(item, tuple):
            pending.extend(item[: _MAX_KEY_ITEMS + 1])


def _set_items(target: Any, keys_and_values: list[Any]) -> None:
    if len(keys_and_values) % 2 or not isinstance(target, (dict, Record)):
        raise MalformedError("keys and values do not match up")
    if isinstance(target, Record):
        target = target.entries
    for key, value in zip(keys_and_values[::2], keys_and_values[1::2]):
        if not isinstance(key, str):
            _check_key(key)
        target[key] = value


def _append_items(target: Any, items: list[Any]) -> None:
    if isinstance(target, Record):
        target = target.items
    _expect(target, list).extend(items)


def _expect(value: Any, kind: type[Any]) -> Any:
    if not isinstance(value, kind):
        raise MalformedError(f"expected a {kind.__name__}, found a {type(value).__name__}")
    return value


def _too_deep() -> MalformedError:
    return MalformedError(f"objects are nested over the limit of {limits.NESTING} levels")


class _Machine:
    """Runs one pickle. Plain values are handled in `run`, and every other operation has a method."""

    def __init__(self, read: Callable[[int], bytes], resolve_storage: Callable[[Any], Any]) -> None:
        self.read = read
        self.resolve_storage = resolve_storage
        self.bytes_left = limits.PICKLE_BYTES
        self.stack: list[Any] = []  # the items since the last mark
        self.below_marks: list[list[Any]] = []  # the stack as it was at each open mark
        self.memo: dict[int, Any] = {}
        self.encoded_by_id: dict[int, tuple[str, bytes]] = {}  # the text is kept, so that no other gets its id

    def run(self) -> Any:
        """The object that the pickle makes."""
        read = self.read
        memo = self.memo
        for _ in range(limits.PICKLE_OPERATIONS):
            operation = _OPERATION_NAMES[read(1)[0]]
            stack = self.stack
            if operation == "BININT1":  # the commonest first
                stack.append(read(1)[0])
            elif operation == "BINGET":
                stack.append(memo[read(1)[0]])
            elif operation == "BINPUT":
                memo[read(1)[0]] = stack[-1]
            elif operation == "LONG_BINPUT":
                memo[_MEMO_INDEX.unpack(read(4))[0]] = stack[-1]
            elif operation == "LONG_BINGET":
                stack.append(memo[_MEMO_INDEX.unpack(read(4))[0]])
            elif operation in _METHODS:
                _METHODS[operation](self)
            elif operation in _NUMBERS:
                number = _NUMBERS[operation]
                stack.append(number.unpack(read(number.size))[0])
            elif operation in _COUNTED:
                length_bytes, decode = _COUNTED[operation]
                length = int.from_bytes(self.take(length_bytes), "little")
                stack.append(decode(self.take(length)))
            elif operation in _CONSTANTS:
                stack.append(_CONSTANTS[operation])
            elif operation in _TUPLE_LENGTHS:
                last_first = [stack.pop() for _ in range(_TUPLE_LENGTHS[operation])]
                stack.append(tuple(last_first[::-1]))
            elif operation == "STOP":
                return stack.pop()
            else:
                raise MalformedError(f"pickle operation {operation} is not one that torch.save writes")
        raise MalformedError(f"the pickle is over the limit of {limits.PICKLE_OPERATIONS} operations")

    # Reading the input

    def spend(self, nbytes: int) -> None:
        self.bytes_left -= nbytes
        if self.bytes_left < 0:
            raise MalformedError(f"the pickle is over the limit of {limits.PICKLE_BYTES >> 20} MiB")

    def take(self, nbytes: int) -> bytes:
        self.spend(nbytes)
        raw = self.read(nbytes)
        if len(raw) != nbytes:
            raise MalformedError("the pickle ends early")
        return raw

    def take_line(self) -> str:
        line = b""
        for _ in range(_MAX_NAME_BYTES + 1):
            byte = self.read(1)
            if byte == b"\n":
                break
            line += byte
        if len(line) > _MAX_NAME_BYTES:
            raise MalformedError(f"a name is longer than {_MAX_NAME_BYTES} bytes")
        self.spend(len(line) + 1)
        return line.decode()

    # The stack and the memo

    def mark(self) -> None:
        self.below_marks.append(self.stack)
        self.stack = []
        if len(self.below_marks) > 2 * limits.NESTING:
            raise _too_deep()

    def pop_to_mark(self) -> list[Any]:
        """Gives the items since the last mark. `self.stack` is another list afterwards."""
        items = self.stack
        self.stack = self.below_marks.pop()
        return items

    def pop(self) -> None:
        if self.stack:
            self.stack.pop()
        else:
            self.pop_to_mark()

    def memoize(self) -> None:
        self.memo[len(self.memo)] = self.stack[-1]

    # Containers

    def make_tuple(self) -> None:
        items = self.pop_to_mark()
        self.stack.append(tuple(items))

    def make_frozenset(self) -> None:
        items = self.pop_to_mark()
        self.stack.append(Record(Global("__builtin__", "frozenset"), (items,)))

    def set_item(self) -> None:
        value = self.stack.pop()
        key = self.stack.pop()
        _set_items(self.stack[-1], [key, value])

    def set_items(self) -> None:
        keys_and_values = self.pop_to_mark()
        _set_items(self.stack[-1], keys_and_values)

    def append_item(self) -> None:
        item = self.stack.pop()
        _append_items(self.stack[-1], [item])

    def append_items(self) -> None:
        items = self.pop_to_mark()
        _append_items(self.stack[-1], items)

    def add_to_set(self) -> None:
        items = self.pop_to_mark()
        record = _expect(self.stack[-1], Record)
        _expect(record.args[0], list).extend(items)

    # Classes and their objects

    def global_from_input(self) -> None:
        module = self.take_line()
        name = self.take_line()
        self.stack.append(Global(module, name))

    def global_from_stack(self) -> None:
        name = _expect(self.stack.pop(), str)
        module = _expect(self.stack.pop(), str)
        if "\n" in module + name or len(module + name) > _MAX_NAME_BYTES:
            raise MalformedError("a class has an impossible name")
        self.stack.append(Global(module, name))

    def storage(self) -> None:
        self.stack[-1] = self.resolve_storage(self.stack[-1])

    def call(self) -> None:
        args = _expect(self.stack.pop(), tuple)
        maker = self.stack[-1]
        takes_long_text = len(args) == 2 and isinstance(args[0], str) and len(args[0]) > _LONG_TEXT
        if takes_long_text and maker == ENCODE and args[1] == "latin1":
            self.stack[-1] = self.encoded_once(args[0])
        else:
            self.stack[-1] = result_of_call(maker, args)

    def encoded_once(self, text: str) -> bytes:
        """Bytes are pickled as a call on a string. One long string, used again and again, must not fill memory."""
        if id(text) not in self.encoded_by_id:
            self.encoded_by_id[id(text)] = (text, text.encode("latin1"))
        _, encoded = self.encoded_by_id[id(text)]
        return encoded

    def new_object(self) -> None:
        args = _expect(self.stack.pop(), tuple)
        self.stack[-1] = Record(self.stack[-1], args, new=True)

    def new_object_with_keywords(self) -> None:
        keywords = self.stack.pop()
        args = self.stack.pop()
        self.stack[-1] = Record(Global("copyreg", "__newobj_ex__"), (self.stack[-1], args, keywords))

    def set_state(self) -> None:
        state = self.stack.pop()
        target = self.stack[-1]
        if isinstance(target, Record):
            target.state = state
        elif isinstance(target, OrderedDict) and isinstance(state, dict) and len(state) <= _MAX_ATTRIBUTES:
            if any(not isinstance(key, str) or hasattr(OrderedDict, key) for key in state):
                raise MalformedError("a dictionary's attribute would hide one of its methods")
            vars(target).update(state)
        else:
            raise MalformedError("state is given to an object that takes none")


_METHODS: dict[str, Callable[[_Machine], object]] = {
    "PROTO": lambda machine: machine.take(1),
    "FRAME": lambda machine: machine.take(8),
    "MARK": _Machine.mark,
    "POP_MARK": _Machine.pop_to_mark,
    "POP": _Machine.pop,
    "MEMOIZE": _Machine.memoize,
    "EMPTY_DICT": lambda machine: machine.stack.append({}),
    "EMPTY_LIST": lambda machine: machine.stack.append([]),
    "EMPTY_SET": lambda machine: machine.stack.append(Record(SET, ([],))),
    "TUPLE": _Machine.make_tuple,
    "FROZENSET": _Machine.make_frozenset,
    "SETITEM": _Machine.set_item,
    "SETITEMS": _Machine.set_items,
    "APPEND": _Machine.append_item,
    "APPENDS": _Machine.append_items,
    "ADDITEMS": _Machine.add_to_set,
    "GLOBAL": _Machine.global_from_input,
    "STACK_GLOBAL": _Machine.global_from_stack,
    "BINPERSID": _Machine.storage,
    "REDUCE": _Machine.call,
    "NEWOBJ": _Machine.new_object,
    "NEWOBJ_EX": _Machine.new_object_with_keywords,
    "BUILD": _Machine.set_state,
}


def load(read: Callable[[int], bytes], persistent: Callable[[Any], Any]) -> Any:
    """One pickle from `read`, which is left just after it. `persistent` gives the storage for a storage's id."""
    try:
        root = _Machine(read, persistent).run()
    except (IndexError, KeyError, TypeError, UnicodeError, struct.error) as error:
        raise MalformedError(f"the pickle is corrupt ({type(error).__name__})") from error
    if any(depth > limits.NESTING for _, depth in walk(root)):
        raise _too_deep()
    return root
