"""The packed layout and attention over it."""
