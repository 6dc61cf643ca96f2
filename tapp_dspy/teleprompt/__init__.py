"""Everything that produces a prefix: the teleprompter, search and generation."""
