"""Notes and losses: saves whose files are not laid out in the usual way."""

_FROM_BASE = "The job must load them itself. 'export' takes them from --base."

NOTES: dict[str, str] = {
    # What was read
    "save-spread-over-nodes": "Reading {folder} together with the other nodes' parts of it: {nodes:some}.",
    "model-file-without-optimizer": (
        "Reading the weights as the model files have them. For the masters and the optimizer's state, give {folder}."
    ),
    "model-file-with-other-parts": "{name} holds only a part of the model. Reading the other parts beside it too.",
    "model-file-of-stage-3": "{name} is from stage 3, and holds no trained weights. Reading the whole save beside it.",
    "model-files-share-one-name": (
        "With load_universal on, DeepSpeed {release} wrote every rank's model file under rank 0's name. All ranks "
        "get the run state of the one that wrote last. Turn load_universal off to resume from an ordinary save."
    ),
    # What the job must set
    "nvme-offload-cannot-load": (
        "The result has no swap files, and stage 3 cannot load it while anything is offloaded to NVMe. "
        'Set the device of {keys:some} to "cpu" or "none".'
    ),
    "hpz-does-not-divide": (
        "The job's zero_hpz_partition_size of {size} does not divide the number of GPUs, {gpus}, so DeepSpeed cannot "
        "form such groups. Set it to {valid_sizes:choices}. The checkpoint is the same for each."
    ),
    "ulysses-job": (
        "The run had Ulysses sequence parallelism of {source_size}, and DP counts those ranks. Batch sizes here are "
        "for a sequence-parallel size of {target_size}. Above 1, only DeepSpeed 0.19.5 or later can load a checkpoint."
    ),
    "zenflow-stays-on": "The matrices are transposed, as ZenFlow has them. Keep it on, or they are loaded wrongly.",
    "result-for-every-node": "The result is one folder. If the nodes share no disk, copy all of it to each.",
    # What verify could not check
    "unchecked-swap-files": (
        "NVMe swap files have no CRCs and do not record their names: they were checked for size and finite values."
    ),
}

LOSSES: dict[str, tuple[str, str]] = {
    "optimizer-files-not-read": (
        "A model file was given, so the optimizer's state beside it is left out.",
        "Give {folder} to keep it.",
    ),
    "nodes-differ": ("The nodes differ in {names:some}, and every rank would get the first node's.", ""),
    "frozen-of-one-rank-saved": (
        "Of the frozen {names:some3}, only one rank's fragments were saved.",
        _FROM_BASE,
    ),
    "frozen-on-nvme-not-saved": (
        "The frozen {names:some3} lay on NVMe, from where DeepSpeed does not save them.",
        _FROM_BASE,
    ),
    "buffers-of-one-rank-saved": (
        "Only one rank's {names:some} was saved. If the ranks had values of their own, as in BatchNorm, they are lost.",
        "",
    ),
    "zenflow-updates-dropped": (
        "ZenFlow's selective updates since its last full step are in the weights and not in the masters, and the "
        "target keeps only the masters.",
        "Reshape to stage 1 or 2, or pass --trust weights to put them into the masters.",
    ),
}
