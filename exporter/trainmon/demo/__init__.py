"""`trainmon demo`: small real trainings, beside GPUs that are simulated and say so."""
