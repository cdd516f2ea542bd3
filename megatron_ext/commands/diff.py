"""diff: whether two checkpoints hold the same logical tensors and run state, whatever their layout."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from megatron_ext import measure
from megatron_ext.commands import reading
from megatron_ext.commands.options import PathLike, ReadOptions, check
from megatron_ext.containers.compare import differences
from megatron_ext.containers.reader import Reader
from megatron_ext.dtypes import epsilon
from megatron_ext.executor.resources import given_cpus
from megatron_ext.executor.run import in_threads
from megatron_ext.families.megatron import FPDT
from megatron_ext.formats import run_state, steps
from megatron_ext.formats.checkpoint import MASTER, WEIGHT, Checkpoint, Parameter
from megatron_ext.formats.source import well_formed
from megatron_ext.geometry import Box
from megatron_ext.placement import WHOLE, Opaque, Replicated
from megatron_ext.tensors import Reduced, Tensor, Value, Zeros, cast, shard, with_rows
from megatron_ext.transforms import vocabulary
from megatron_ext.transforms.restate import LAYOUT_ARGS

if TYPE_CHECKING:
    from typing_extensions import Unpack

_PROGRESS_KEYS = (
    "lr_scheduler",
    "data_sampler",
    "random_ltd",
    "skipped_steps",
    "global_steps",
    "global_samples",
)


@dataclass(frozen=True)
class Comparison:
    differences: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    compared: int = 0  # tensors, counting each state
    weights_only: bool = False

    @property
    def same(self) -> bool:
        return not self.differences


def _by_key(checkpoint: Checkpoint, canonical: bool) -> dict[str, str]:
    """Each name under which a tensor can be matched, and its own name."""
    names = {**{name: name for name in checkpoint.parameters}, **checkpoint.aliases}
    spell = checkpoint.model.naming.canonical if canonical and checkpoint.model else lambda name: name
    return {spell(name) or name: own for name, own in names.items() if own in checkpoint.parameters}


def _is_summed(parameter: Parameter) -> bool:
    return isinstance(parameter.placement, Replicated) and parameter.placement.summed


def _copies(parameter: Parameter, state: str, fuse: bool) -> list[list[Value]]:
    if state not in parameter.copies:
        return [
            [
                {
                    part: Zeros(t.shape, parameter.dtype(MASTER))
                    for part, t in _copies(parameter, MASTER, fuse)[0][0].items()
                }
            ]
        ]
    copies = parameter.copies[state]
    if _is_summed(parameter) and state in (WEIGHT, MASTER):
        total = Reduced([value[WHOLE] for value in parameter.copies[parameter.best][0]])
        return [[{WHOLE: cast(total, parameter.dtype(state))}]]
    return [[{WHOLE: shard(v, parameter.placement)} for v in stage] for stage in copies] if fuse else copies


def _pairs(a: list[list[Value]], b: list[list[Value]]) -> Iterator[tuple[Value, Value]]:
    """Copy with copy. Where one side has fewer, its last stands for the rest."""
    for stage in range(max(len(a), len(b))):
        left, right = a[min(stage, len(a) - 1)], b[min(stage, len(b) - 1)]
        for rank in range(max(len(left), len(right))):
            yield left[min(rank, len(left) - 1)], right[min(rank, len(right) - 1)]


@dataclass
class _Tensors:
    a: Checkpoint
    b: Checkpoint
    weights_only: bool
    notes: list[str]

    def _rows(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Rows that only one side has are ignored if they are known to be padding, and must be zero if not."""
        few, many = sorted((x.shape[0], y.shape[0]))
        true = vocabulary.true_size(self.a) or vocabulary.true_size(self.b)
        self.notes.append(f"The vocabulary is padded to {x.shape[0]} rows in A and {y.shape[0]} in B.")
        rows = few if true and true <= few else many
        return with_rows(x, rows), with_rows(y, rows)

    def _state(self, label: str, p: Parameter, q: Parameter, states: tuple[str, str], reader: Reader) -> str | None:
        fuse, gap = p.placement.parts.keys() != q.placement.parts.keys(), measure.Gap()
        scale = 0.0
        for left, right in _pairs(_copies(p, states[0], fuse), _copies(q, states[1], fuse)):
            for part in left:
                x, y = left[part], right[part]
                padded = vocabulary.is_vocabulary(p) or vocabulary.is_vocabulary(q)
                if padded and x.shape != y.shape and x.shape[1:] == y.shape[1:]:
                    x, y = self._rows(x, y)
                if self.weights_only:  # the finer one, rounded as an export would
                    narrow = min(x.dtype, y.dtype, key=lambda dtype: dtype.itemsize)
                    x, y = cast(x, narrow), cast(y, narrow)
                if (x.shape, x.dtype) != (y.shape, y.dtype):
                    return f"{label}: {x.dtype.name} {list(x.shape)} against {y.dtype.name} {list(y.shape)}"
                found = measure.gap([x, y], measure.windows(Box.whole(x.shape)), reader)
                gap = measure.Gap(
                    max(gap.count, found.count) if not fuse and len(left) == 1 else gap.count + found.count,
                    max(gap.largest, found.largest),
                )
                if (
                    found.count
                    and _is_summed(p)
                    and states[0] in (WEIGHT, MASTER)
                    and self.a.topology.tp != self.b.topology.tp
                ):
                    scale = float(np.abs(x.read(reader).astype(np.float64)).max()) * epsilon(x.dtype)
        if 0 < gap.largest <= 2 * scale:
            self.notes.append("Biases that TP ranks add up agree to rounding, as dividing them by TP allows.")
            return None
        return f"{label}: {gap.count} values differ, by up to {gap.largest:.3g}" if gap.count else None

    def compare(self, name: str, other: str) -> tuple[list[str], int]:
        p, q = self.a.parameters[name], self.b.parameters[other]
        uncut = any(isinstance(r.placement, Opaque) and len(r.placement.shapes) > 1 for r in (p, q))
        if uncut and p.placement.parts.keys() != q.placement.parts.keys():
            return [f"{name}: it has no rule, so it cannot be compared across TP degrees. Give --rules."], 0
        found, pairs = [], [(p.best, q.best)] if self.weights_only else []
        for state in () if self.weights_only else dict.fromkeys([*p.copies, *q.copies]):
            if all(state in r.copies or (state != MASTER and MASTER in r.copies) for r in (p, q)):
                pairs.append((state, state))
            elif self.a.optimizer and self.b.optimizer:
                found.append(f"{name}/{state}: only in {'A' if state in p.copies else 'B'}")
        with Reader(32 * measure.WINDOW) as reader:
            found += filter(None, (self._state(f"{name}/{pair[0]}", p, q, pair, reader) for pair in pairs))
        return found, len(pairs)


def _run_state(checkpoint: Checkpoint, rank: tuple[int, int]) -> dict[str, Any]:
    """Without what only describes the layout."""
    state = checkpoint.ranks[rank][0] if checkpoint.ranks else {}
    layout = (*run_state.ENGINE_KEYS, run_state.UNIVERSAL_INFO, "checkpoint_info")
    found = {k: v for k, v in state.items() if k not in layout or (k in _PROGRESS_KEYS and v is not None)}
    if args := run_state.args_of(state):
        found["args"] = {
            key: value for key, value in args.items() if key not in LAYOUT_ARGS and not key.startswith(FPDT)
        }
    if isinstance(found.get("rng_state"), list):
        found["rng_state"] = found["rng_state"][:1]
    return found


def _optimizers(a: Checkpoint, b: Checkpoint, matched: dict[str, str]) -> list[str]:
    if not a.optimizer or not b.optimizer:
        return [f"optimizer state: only in {'A' if a.optimizer else 'B'}"] if a.optimizer or b.optimizer else []
    scales = [c.scale or {"cur_scale": 1} for c in (a.optimizer, b.optimizer)]
    common_keys = [key for key in scales[0] if key in scales[1]]
    sides: list[dict[str, Any]] = [{key: scale[key] for key in common_keys} for scale in scales]
    found = list(differences(sides[0], sides[1], measure.same_views, "loss scale"))
    settings, counts = [c.settings_by_name() for c in (a, b)], [steps.optimizer_steps(c) for c in (a, b)]
    seen: dict[str, list[str]] = {}
    for pair in matched.items():
        known = all(own.get(name) for own, name in zip(settings, pair))
        sides = []
        for checkpoint, name, own, count in zip((a, b), pair, settings, counts):
            scalars = {key: scalar.value for key, scalar in checkpoint.parameters[name].scalars.items()}
            group = {k: v for k, v in (own[name] or {}).items() if k != "name"} if known else {}
            sides.append({**group, **scalars, "step": count.get(name)})
        for line in differences(sides[0], sides[1], measure.same_views):
            seen.setdefault(line, []).append(pair[0])
    return found + [
        f"optimizer {line} (for {names[0]}{f' and {len(names) - 1} more' * (len(names) > 1)})"
        for line, names in seen.items()
    ]


def diff(
    a: PathLike,
    b: PathLike,
    *,
    weights_only: bool = False,
    tag_b: str | None = None,
    progress: Callable[[int, int], None] | None = None,
    **options: Unpack[ReadOptions],
) -> Comparison:
    """Compares bit for bit. `tag` chooses in A and `tag_b` in B."""
    check(options, ReadOptions)
    left, right = reading.read(a, options), reading.read(b, {**options, "tag": tag_b})
    weights_only = weights_only or "state_dict" in (left.format, right.format)
    keys = [_by_key(checkpoint, bool(left.model and right.model)) for checkpoint in (left, right)]
    found = [
        f"{name}: only in {side}"
        for side, own, other in zip("AB", keys, keys[::-1])
        for key, name in own.items()
        if key not in other
    ]
    matched = {name: keys[1][key] for key, name in keys[0].items() if key in keys[1]}
    pairs = list(dict.fromkeys((name, keys[1][key]) for key, name in keys[0].items() if key in keys[1]))
    tensors = _Tensors(left, right, weights_only, [])
    sizes = {
        name: sum(p.numel * p.dtype(s).itemsize for s in ([p.best] if weights_only else p.copies))
        for name, p in left.parameters.items()
    }
    done, total, lock = 0, sum(sizes[name] for name, _ in pairs), threading.Lock()

    def compare(pair: tuple[str, str]) -> tuple[list[str], int]:
        nonlocal done
        result = tensors.compare(*pair)
        with lock:
            done += sizes[pair[0]]
            if progress:
                progress(done, total)
        return result

    results = in_threads(compare, pairs, min(given_cpus(), 8))
    found += [line for lines, _ in results for line in lines]
    if not weights_only:
        with well_formed(left.location.folder):
            found += _optimizers(left, right, matched)
            alike = left.ranks.keys() == right.ranks.keys() and left.ranks
            for rank in left.ranks if alike else [(0, 0)]:
                lines = differences(_run_state(left, rank), _run_state(right, rank), measure.same_views)
                found += [line for line in lines if line not in found]
    return Comparison(found, sorted(set(tensors.notes)), sum(count for _, count in results), weights_only)
