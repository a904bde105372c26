"""The memory guard: it decides inside the job, and all ranks act together."""
