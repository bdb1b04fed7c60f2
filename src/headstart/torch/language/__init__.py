"""Initialize models of text from token co-occurrence, and write an induction circuit."""
