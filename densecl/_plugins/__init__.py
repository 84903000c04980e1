"""Hook specifications, their dispatch through pluggy, and the registry."""
