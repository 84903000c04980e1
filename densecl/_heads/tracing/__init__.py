"""Reading a model's structure from the operations of a run."""
