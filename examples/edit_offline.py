"""Clips the weights of a saved checkpoint and shares it out over five ranks, in one pass and without torch.

python examples/edit_offline.py SRC DST
"""

import sys

import megatron_ext

if __name__ == "__main__":
    source, target = sys.argv[1:]
    megatron_ext.edit(
        source, target, function=lambda name, array: array.clip(-0.25, 0.25), function_of=r".*weight", dp=5
    )
    largest = max(abs(array).max() for name, array in megatron_ext.open_checkpoint(target).items() if "weight" in name)
    print(f"The largest weight is now {largest}.")
