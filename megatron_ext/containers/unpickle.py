"""Reads a pickle as data. Nothing is imported or called, and time and memory are bounded.

A pickle is a program for a stack machine. The standard library's pickletools describes each of its operations.
"""

from __future__ import annotations

import io
import pickle
import struct
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, BinaryIO, ClassVar, NamedTuple

from megatron_ext.containers.records import Global, Record, walk
from megatron_ext.containers.torch_objects import ENCODE, SET, result_of_call
from megatron_ext.core import limits
from megatron_ext.core.errors import MalformedError, over_limit

_MAX_KEY_ITEMS = 64
_MAX_ATTRIBUTES = 64  # of an OrderedDict
_MAX_NAME_BYTES = 1024
_MAX_INTEGER_BYTES = 1024
_LONG_TEXT = 256  # characters
_OPERATIONS_BETWEEN_CHECKS = 1 << 14
_MEMO_ENTRY_BYTES = 100
_TUPLE_BYTES = 56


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
        raise over_limit("an integer", f"{_MAX_INTEGER_BYTES:,} bytes")
    return int.from_bytes(raw, "little", signed=True)


def _bytearray(raw: bytes) -> Record:
    return Record(Global("__builtin__", "bytearray"), (raw,))


class _Counted(NamedTuple):
    """A value that is written after its length."""

    length_bytes: int
    decode: Callable[[bytes], Any]


class Method(NamedTuple):
    """How the machine carries out an operation."""

    run: Callable[[Any], object]  # is given the machine
    object_bytes: int = 0  # about how much memory the object takes that it makes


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
            raise over_limit("a dictionary key is too large: it", f"{_MAX_KEY_ITEMS} items of 64 bits")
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
    return over_limit("the depth to which objects are nested", f"{limits.NESTING} levels")


class Machine:
    """Runs one pickle. Plain values are handled in `_run_some`, and every other operation has a method."""

    most_operations: int | None = None  # by default the limit of any pickle

    def __init__(self, file: BinaryIO, resolve_storage: Callable[[Any], Any]) -> None:
        self.file = file
        self.read = file.read
        self.resolve_storage = resolve_storage
        self.first_byte = file.tell()
        self.stop_byte = file.seek(0, io.SEEK_END)
        file.seek(self.first_byte)
        self.operations = 0
        self.object_bytes = 0  # an estimate
        self.has_stopped = False
        self.stack: list[Any] = []  # the items since the last mark
        self.below_marks: list[list[Any]] = []  # the stack as it was at each open mark
        self.memo: dict[int, Any] = {}
        self.fetched: set[int] = set()  # the indices at which the memo was read
        self.finished_by_id: dict[int, Any] = {}  # what `push_finished` was given
        self.encoded_by_id: dict[int, tuple[str, bytes]] = {}  # the text is kept, so that no other gets its id

    def run(self, until_marks: int = -1) -> None:
        """Runs to the pickle's end, or until an operation leaves this many marks open."""
        is_paused = False
        while not is_paused and not self.has_stopped:
            try:
                is_paused = self._run_some(until_marks)
            except (IndexError, KeyError, TypeError, UnicodeError, struct.error) as error:
                raise MalformedError(f"the pickle is corrupt ({type(error).__name__})") from error
            self._check_limits()

    def result(self) -> Any:
        """Runs the rest, and gives the object that the pickle makes."""
        self.run()
        root = self.stack[-1]
        if any(depth > limits.NESTING for _, depth in walk(root, self.finished_by_id.keys() - {id(root)})):
            raise _too_deep()
        return root

    def push_finished(self, value: Any, remembered: dict[int, Any]) -> None:
        """In place of operations whose outcome is known. The value is shared, so the pickle may not change it."""
        self.stack.append(value)
        self.memo.update(remembered)
        self.finished_by_id[id(value)] = value

    def _check_limits(self) -> None:
        most_operations = self.most_operations or limits.PICKLE_OPERATIONS
        if self.operations > most_operations:
            raise over_limit("its pickle", f"{most_operations:,} operations")
        pickle_bytes = self.file.tell() - self.first_byte
        in_proportion = limits.OBJECT_BYTES_OF_ANY_PICKLE + limits.OBJECT_BYTES_PER_PICKLE_BYTE * pickle_bytes
        allowed_bytes = min(in_proportion, limits.OBJECT_BYTES)
        if self.object_bytes + _MEMO_ENTRY_BYTES * len(self.memo) > allowed_bytes:
            raise over_limit("the memory that its pickle's operations ask for", f"{allowed_bytes >> 20:,} MiB")

    def _run_some(self, until_marks: int) -> bool:
        """Gives whether it has come to the end or to `until_marks`."""
        read = self.read
        methods = self.methods
        memo = self.memo
        fetched = self.fetched
        below_marks = self.below_marks
        for count in range(1, _OPERATIONS_BETWEEN_CHECKS + 1):
            operation = _OPERATION_NAMES[read(1)[0]]
            stack = self.stack
            if operation == "BININT1":  # the commonest first
                stack.append(read(1)[0])
            elif operation == "BINGET":
                index = read(1)[0]
                fetched.add(index)
                stack.append(memo[index])
            elif operation == "BINPUT":
                memo[read(1)[0]] = stack[-1]
            elif operation == "LONG_BINPUT":
                memo[_MEMO_INDEX.unpack(read(4))[0]] = stack[-1]
            elif operation == "LONG_BINGET":
                (index,) = _MEMO_INDEX.unpack(read(4))
                fetched.add(index)
                stack.append(memo[index])
            elif operation in methods:
                method, object_bytes = methods[operation]
                method(self)
                self.object_bytes += object_bytes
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
                self.object_bytes += _TUPLE_BYTES
            elif operation == "STOP":
                self.stack = [stack.pop()]
                self.has_stopped = True
                self.operations += count
                return True
            else:
                raise MalformedError(f"pickle operation {operation} is not one that torch.save writes")
            if len(below_marks) == until_marks:
                self.operations += count
                return True
        self.operations += _OPERATIONS_BETWEEN_CHECKS
        return False

    # Reading the input

    def take(self, nbytes: int) -> bytes:
        if nbytes > _LONG_TEXT:
            self.check_length(nbytes)
        raw = self.read(nbytes)
        if len(raw) != nbytes:
            raise MalformedError("the pickle ends early")
        return raw

    def check_length(self, nbytes: int) -> None:
        stop_byte = self.file.tell() + nbytes
        if stop_byte > self.stop_byte:
            raise MalformedError(f"the pickle ends early: a value of {nbytes:,} bytes runs past its limit")
        if stop_byte - self.first_byte > limits.PICKLE_BYTES:
            raise over_limit("its pickle", f"{limits.PICKLE_BYTES >> 30} GiB")

    def take_line(self) -> str:
        line = self.file.readline(_MAX_NAME_BYTES + 1)
        if not line.endswith(b"\n"):
            raise MalformedError(f"a name does not end within {_MAX_NAME_BYTES} bytes")
        return line[:-1].decode()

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

    def unfinished(self) -> Any:
        """The last item of the stack, for an operation that changes it."""
        target = self.stack[-1]
        if id(target) in self.finished_by_id:
            raise MalformedError("the pickle changes an object that was taken for finished")
        return target

    def make_tuple(self) -> None:
        items = self.pop_to_mark()
        self.stack.append(tuple(items))

    def make_frozenset(self) -> None:
        items = self.pop_to_mark()
        self.stack.append(Record(Global("__builtin__", "frozenset"), (items,)))

    def set_item(self) -> None:
        value = self.stack.pop()
        key = self.stack.pop()
        _set_items(self.unfinished(), [key, value])

    def set_items(self) -> None:
        keys_and_values = self.pop_to_mark()
        _set_items(self.unfinished(), keys_and_values)

    def append_item(self) -> None:
        item = self.stack.pop()
        _append_items(self.unfinished(), [item])

    def append_items(self) -> None:
        items = self.pop_to_mark()
        _append_items(self.unfinished(), items)

    def add_to_set(self) -> None:
        items = self.pop_to_mark()
        record = _expect(self.unfinished(), Record)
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
        target = self.unfinished()
        if isinstance(target, Record):
            target.state = state
        elif isinstance(target, OrderedDict) and isinstance(state, dict) and len(state) <= _MAX_ATTRIBUTES:
            if any(not isinstance(key, str) or hasattr(OrderedDict, key) for key in state):
                raise MalformedError("a dictionary's attribute would hide one of its methods")
            vars(target).update(state)
        else:
            raise MalformedError("state is given to an object that takes none")

    methods: ClassVar[Mapping[str, Method]] = {
        "PROTO": Method(lambda machine: machine.take(1)),
        "FRAME": Method(lambda machine: machine.take(8)),
        "MARK": Method(mark),
        "POP_MARK": Method(pop_to_mark),
        "POP": Method(pop),
        "MEMOIZE": Method(memoize),
        "EMPTY_DICT": Method(lambda machine: machine.stack.append({}), 120),
        "EMPTY_LIST": Method(lambda machine: machine.stack.append([]), 64),
        "EMPTY_SET": Method(lambda machine: machine.stack.append(Record(SET, ([],))), 300),
        "TUPLE": Method(make_tuple, _TUPLE_BYTES),
        "FROZENSET": Method(make_frozenset, 300),
        "SETITEM": Method(set_item),
        "SETITEMS": Method(set_items),
        "APPEND": Method(append_item),
        "APPENDS": Method(append_items),
        "ADDITEMS": Method(add_to_set),
        "GLOBAL": Method(global_from_input, 100),
        "STACK_GLOBAL": Method(global_from_stack, 48),
        "BINPERSID": Method(storage),
        "REDUCE": Method(call, 200),
        "NEWOBJ": Method(new_object, 200),
        "NEWOBJ_EX": Method(new_object_with_keywords, 300),
        "BUILD": Method(set_state),
    }


def load(file: BinaryIO, persistent: Callable[[Any], Any]) -> Any:
    """One pickle from `file`, which is left just after it. `persistent` gives the storage for a storage's id."""
    return Machine(file, persistent).result()
