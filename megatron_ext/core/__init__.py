"""Boxes, placements, lazy tensors, the neutral checkpoint and the plan. Knows no file and no trainer."""
