"""Notes and losses: experts, and the names of a stage 0 optimizer's entries."""

from megatron_ext.wording.reading_notes import LIST_THE_GROUPS

_GIVE_THE_SIZE = "If it has a max_group_size of its own, give that with --expert-group-size."

NOTES: dict[str, str] = {
    "expert-group-size-assumed": (
        "The job is taken to split its groups of experts at DeepSpeed's default of {size} elements. " + _GIVE_THE_SIZE
    ),
    "expert-groups-taken-as-unlimited": "The job is taken not to split its groups of experts. " + _GIVE_THE_SIZE,
    "routers-may-need-fp32": (
        "At stage 3 DeepSpeed keeps this kind of router in fp32 if the model asks for it, as DeepSeek-V3 does, and "
        "then loads only a result that was written with --keep-fp32 '.*router.gate.weight'."
    ),
    "empty-parameters-listed": (
        "{names:some3} have no elements, and the save does not tell whether they are frozen. They are taken to be "
        "in the job's optimizer."
    ),
    "entries-matched-by-dimensions": (
        "The optimizer's entries have no names. They match in one way only, if a group's empty entries are vectors "
        "just where its others are."
    ),
    "entries-matched-by-emptiness": (
        "The optimizer's entries have no names. They match in one way only, if the empty ones are those of the "
        "parameters without elements."
    ),
    "entries-of-tied-layers": (
        "This pipeline has tied layers, and a save at stage 0 does not tell which, so its optimizer's entries cannot "
        "be given names. 'export' gives the weights."
    ),
    "entries-moved-in-model-order": (
        "The optimizer's entries have no names. They are moved as for a job that lists its layers and experts in the "
        "model's order. If yours does not, list its groups in a --rules file."
    ),
}

LOSSES: dict[str, tuple[str, str]] = {
    "scalars-differ-by-ep-rank": (
        "The EP ranks' optimizers keep different numbers beside the experts' moments. All would get the first's.",
        "Keep the topology and the ZeRO stage.",
    ),
    "routers-saved-by-dtype": (
        "Stage 3 saved AutoEP's routers in a group with another dtype, which hides their place in it. They are taken "
        "to be in the model's order. They come last if the job made a list of its parameters before "
        "deepspeed.initialize, and then parameters would get each other's masters and moments.",
        LIST_THE_GROUPS,
    ),
    "empty-parameters-unplaced": (
        "{names:some3} have no elements, and the save does not tell where the job's optimizer lists them. They are "
        "left out of its groups, so stage 0 loads the result only if the job freezes them and leaves them out too.",
        "Choose stage 1, 2 or 3.",
    ),
}
