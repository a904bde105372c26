"""What is read of a job from outside it, for `trainmon run`, `trainmon watch` and the exporter alike."""
