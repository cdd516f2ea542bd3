"""One pass that writes a plan, and one that only scans: ranges, threads, tasks and journal. Knows no model."""
