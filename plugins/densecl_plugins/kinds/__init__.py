"""Head kinds beyond the core's."""
