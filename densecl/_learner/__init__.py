"""What users call: `wrap`, the `Learner` and `evaluate`."""
