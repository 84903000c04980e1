"""`print(cl)` and `cl.report()`."""
