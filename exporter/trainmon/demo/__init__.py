"""`trainmon demo`: small real trainings, with GPUs that are labelled as simulated."""
