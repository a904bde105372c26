"""`trainmon run`: starts a job, passes on its output, and reports how it ends."""
