"""Everything that is read: GPUs, log directories and push formats."""
