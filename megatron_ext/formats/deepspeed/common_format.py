"""What the native and the universal format do alike. formats/protocol.py describes each method."""

from __future__ import annotations

from pathlib import Path

from megatron_ext.core.checkpoint import Checkpoint, Location
from megatron_ext.core.notes import Note
from megatron_ext.core.problems import Fault
from megatron_ext.formats.comparable import Comparable, RunState
from megatron_ext.formats.deepspeed import engines, folder, portable, roles
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint, SaveLayout
from megatron_ext.formats.deepspeed.read_only import checks, comparison, description
from megatron_ext.formats.description import Description


class DeepSpeedFormat:
    """A tag folder whose checkpoint has a SaveLayout. A format adds `find`, `read`, `kept_ranks` and `lay_out`."""

    takes_roles = True

    def is_save(self, path: Path) -> bool:
        """A tag folder or a save directory, of either format."""
        return folder.is_save(path)

    def portable(self, checkpoint: DeepSpeedCheckpoint) -> Checkpoint:
        """With the optimizer and the run as a job without DeepSpeed has them."""
        return portable.portable(checkpoint)

    def is_own(self, checkpoint: Checkpoint) -> bool:
        """Either format takes the other's as it is."""
        return isinstance(checkpoint.native, SaveLayout)

    def by_role(self, checkpoint: DeepSpeedCheckpoint) -> Checkpoint:
        """Names the tensors of a Megatron or GPT-NeoX model by their roles. Any other stays as it is."""
        return roles.by_role(checkpoint)

    def tensor_files(self, location: Location) -> list[Path]:
        """Those in the tag folder, and a wrapper's around it."""
        return checks.tensor_files(location)

    def is_alike_on_all_ranks(self, path: Path) -> bool:
        """The model files of stage 3 are."""
        return path.match("zero_pp_rank_*_model_states.pt")

    def other_engines(self, path: Path, tag: str | None, location: Location) -> list[Path]:
        """Each one's tag, under the path that leads to it."""
        return [location.home_of_tags / other_tag for other_tag in engines.other_engine_tags(path, tag, location)]

    def faults(self, checkpoint: DeepSpeedCheckpoint) -> list[Fault]:
        """Files from two saves."""
        return checks.faults(checkpoint)

    def unchecked(self, checkpoint: DeepSpeedCheckpoint) -> list[Note]:
        """Ranks' files that could have been swapped."""
        return checks.unchecked(checkpoint)

    def describe(self, checkpoint: DeepSpeedCheckpoint, gpus: int | None) -> Description:
        """The release, the ZeRO stage, the model and its pipeline."""
        return description.describe(checkpoint, gpus)

    def comparable(self, checkpoint: DeepSpeedCheckpoint) -> Comparable:
        """With the roles that let two trainers' tensors be matched."""
        return comparison.comparable(checkpoint)

    def run_state(self, checkpoint: DeepSpeedCheckpoint) -> RunState:
        """The engine's progress, and all that the trainer saved."""
        return comparison.run_state_of(checkpoint)
