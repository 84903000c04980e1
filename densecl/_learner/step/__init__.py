"""The way of one training step: the terms of the loss, the checks, and the optimizer's step."""
