"""`make demo`: the driver at work, as a transcript of a shell."""
