"""Files, signals and processes that cope with full disks and killed jobs."""
