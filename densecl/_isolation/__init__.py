"""Running and copying the user's model without leaving a trace in it."""
