"""Files, signals and processes, when disks fill and jobs are killed."""
