"""Output is sent to the disk as it is made, except for the end of a run that is not synced."""

import os
from collections import Counter

import numpy as np
import pytest
import torch

from megatron_ext.containers import torch_write
from megatron_ext.core.plan import Plan
from megatron_ext.engine import ranges, run, writeback
from support.recipes import Source

MIB = 1 << 20


@pytest.mark.parametrize(("fsync", "times"), [(True, [4, 4, 3, 3, 2, 1]), (False, [4, 4, 3, 3, 0, 0])])
def test_the_last_batches_are_sent_only_for_a_sync_and_earlier_ones_are_freed(tmp_path, monkeypatch, fsync, times):
    source, plan, array = Source(tmp_path), Plan(), np.arange(MIB // 4, dtype=np.float32)
    for number in range(6):
        torch_write.save(plan, f"{number}.pt", plan.tensor(source.stored(array + number)))
    advised, advise, close = Counter(), os.posix_fadvise, writeback.Writeback.close

    def counted(descriptor, *rest):
        advised[os.fstat(descriptor).st_ino] += 1
        advise(descriptor, *rest)

    def close_when_idle(self):
        self._thread.shutdown()
        close(self)

    monkeypatch.setattr(os, "posix_fadvise", counted)
    monkeypatch.setattr(writeback.Writeback, "close", close_when_idle)
    monkeypatch.setattr(writeback, "_TAIL_BYTES", 2 * MIB)
    monkeypatch.setattr(ranges, "BATCH_BYTES", MIB)
    run.execute(plan, tmp_path / "out", source.paths, "", run.Settings(fsync=fsync, workers=1))
    files = sorted((tmp_path / "out").iterdir())
    assert [advised[path.stat().st_ino] for path in files] == times
    assert all(np.array_equal(torch.load(path), array + number) for number, path in enumerate(files))
