"""The save directory of Megatron-LM's pretrain_gpt.py. formats/protocol.py describes each method."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

from megatron_ext.core.checkpoint import Checkpoint, Location, Topology
from megatron_ext.core.notes import Note
from megatron_ext.core.problems import Fault, FaultKind
from megatron_ext.formats.comparable import Comparable, RunState
from megatron_ext.formats.description import Description, Fit
from megatron_ext.formats.megatron_core import finding, job, layout, model, read, write
from megatron_ext.formats.megatron_core.layout import CoreCheckpoint, CoreLayout
from megatron_ext.formats.megatron_core.placements import Heads
from megatron_ext.formats.protocol import Format, Hints, KeptRanks, LaidOut, Target
from megatron_ext.options import ConvertOptions
from megatron_ext.trainers import torch_optimizer
from megatron_ext.trainers.megatron import core_names
from megatron_ext.transforms import vocabulary

# The arguments that a reshape changes, or leaves out.
_LAYOUT_ARGS = re.compile(
    r".*(parallel_size|pipeline_num_layers|pipeline_split|parallel_layout|pipeline_stage|pipeline_rank|vocab_size.*)"
    r"|world_size|micro_batch_size|ckpt_format|use_dist_ckpt|no_save_(rng|optim)|params_dtype"
)


def _fits(checkpoint: CoreCheckpoint, gpus: int) -> list[Fit]:
    fits = []
    for tp, pp in product(job.valid_tp(checkpoint), job.valid_pp(checkpoint)):
        dp, left_over = divmod(gpus, tp * pp)
        ep_degrees = [ep for ep in job.valid_ep(checkpoint, Topology(tp, pp, dp)) if ep <= checkpoint.topology.ep]
        if left_over or not ep_degrees:
            continue
        its_job = job.described_by(checkpoint, {"tp": tp, "pp": pp, "dp": dp, "ep": ep_degrees[-1]})
        divides = job.micro_batch(checkpoint, its_job) in (None, checkpoint.progress.micro_batch)
        nbytes = job.bytes_per_gpu(checkpoint, its_job)
        fits.append(Fit(tp=tp, pp=pp, dp=dp, ep=ep_degrees[-1], bytes_per_gpu=nbytes, batch_divides=divides))
    return fits


class MegatronCoreFormat:
    """A folder for each iteration. It is read as torch_dist or by rank, and written as torch_dist."""

    name = layout.NAME
    options: Collection[str] = (
        *("tp", "pp", "vpp", "dp", "ep", "dtype", "group_settings", "padded_vocab_size", "new_rows"),
        *("trainer", "add_zero_biases", "config"),
    )
    takes_several_models = False
    takes_roles = True

    def is_save(self, path: Path) -> bool:
        """A save directory, or one iteration's folder."""
        return finding.is_iteration(path) or finding.is_save_directory(path)

    def find(self, path: Path, tag: str | None) -> Location:
        """Takes either."""
        return finding.locate(path, tag)

    def read(self, path: Path, location: Location, hints: Hints) -> CoreCheckpoint:
        """Reads the index, the common state, and a sample of each master and weight."""
        return read.read(location, hints)

    def by_role(self, checkpoint: CoreCheckpoint) -> Checkpoint:
        """Refuses a model that no Architecture describes."""
        return model.by_role(checkpoint)

    def portable(self, checkpoint: CoreCheckpoint) -> Checkpoint:
        """The reader has filled in most of the neutral fields already."""
        return model.portable(checkpoint)

    def is_own(self, checkpoint: Checkpoint) -> bool:
        """Only what it has read."""
        return isinstance(checkpoint.native, CoreLayout)

    def kept_ranks(self, checkpoint: CoreCheckpoint, target: Target[ConvertOptions]) -> KeptRanks:
        """Keeps none, since each tensor is written once."""
        job.described_by(checkpoint, target.options)
        return KeptRanks()

    def lay_out(self, checkpoints: Sequence[Checkpoint], target: Target[ConvertOptions]) -> LaidOut:
        """Plans a save that loads at any topology. A model that no run saved becomes a release."""
        (checkpoint,) = checkpoints
        return write.lay_out(checkpoint, target)

    def tensor_files(self, location: Location) -> list[Path]:
        """Those in the iteration's folder."""
        return finding.tensor_files(location.folder)

    def is_alike_on_all_ranks(self, path: Path) -> bool:
        """No: ranks differ in their layers."""
        return False

    def other_engines(self, path: Path, tag: str | None, location: Location) -> list[Path]:
        """None: a save has one model."""
        return []

    def faults(self, checkpoint: CoreCheckpoint) -> list[Fault]:
        """Optimizer state that does not belong to the weights."""
        why = checkpoint.optimizer.damage if checkpoint.optimizer else checkpoint.native.disagreement
        return [Fault(FaultKind.MISMATCH, str(checkpoint.location.folder), why)] if why else []

    def unchecked(self, checkpoint: CoreCheckpoint) -> list[Note]:
        """Nothing: a data file from another step has masters that disagree with the weights."""
        return []

    def describe(self, checkpoint: CoreCheckpoint, gpus: int | None) -> Description:
        """The model's sizes, and how the optimizer's state is saved."""
        native = checkpoint.native
        heads = Heads.of(native.args)
        sizes: dict[str, object] = {
            "family": "megatron-gpt",
            "num_layers": layout.count(native.args, "num_layers", default=0) or None,
            "hidden_size": layout.count(native.args, "hidden_size", default=0) or None,
            "num_attention_heads": heads.queries,
            "num_key_value_heads": heads.groups,
            "num_experts": layout.count(native.args, "num_experts", default=0) or None,
            "virtual_stages": layout.count(native.args, "virtual_pipeline_model_parallel_size", default=0) or None,
            "tied_embeddings": core_names.HEAD not in checkpoint.parameters,
            "vocab_size": checkpoint.vocabulary.tokens,
            "padded_vocab_size": vocabulary.padded_size(checkpoint),
        }
        valid_ep = job.valid_ep(checkpoint, checkpoint.topology)
        return Description(
            model=sizes,
            valid_degrees={"tp": job.valid_tp(checkpoint), "pp": job.valid_pp(checkpoint), "ep": valid_ep},
            bytes_per_gpu=job.bytes_per_gpu(checkpoint, job.described_by(checkpoint, {})),
            fits=None if gpus is None else _fits(checkpoint, gpus),
            backend="Megatron-Core",
            consumed_samples=checkpoint.progress.samples,
            optimizer_wrapper=native.sharding.value if native.sharding else None,
            optimizer_step=max(torch_optimizer.step_counts(checkpoint).values(), default=None),
        )

    def comparable(self, checkpoint: CoreCheckpoint) -> Comparable:
        """With the roles that let another trainer's tensors be matched."""
        roles = {name: core_names.neutral_name(name) for name in checkpoint.parameters}
        is_tied = core_names.HEAD not in checkpoint.parameters
        return Comparable(checkpoint, roles, input_embeddings=() if is_tied else (core_names.EMBEDDING,))

    def run_state(self, checkpoint: CoreCheckpoint) -> RunState:
        """The counts, the schedule, and the arguments that do not describe the layout."""
        args = {key: value for key, value in checkpoint.native.args.items() if write.is_plain(value)}
        settings = {key: value for key, value in args.items() if not _LAYOUT_ARGS.fullmatch(key)}
        return replace(RunState.of_portable(checkpoint), settings=settings)


FORMAT: Format = MegatronCoreFormat()
