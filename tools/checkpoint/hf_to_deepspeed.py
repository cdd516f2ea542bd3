#!/usr/bin/env python3
"""The command hf_to_deepspeed, from a clone in which only the dependencies need be installed."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent.parent))
    from megatron_ext.cli import scripts

    scripts.hf_to_deepspeed()
