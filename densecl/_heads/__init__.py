"""What a head is: its kind, its layers, its capacity, and how to find and resize it."""
