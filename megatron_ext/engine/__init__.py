"""One pass that writes a plan, and one that only scans: windows, threads, ranks and journal. Knows no model."""
