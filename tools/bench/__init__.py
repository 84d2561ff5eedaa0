"""`make bench`. Documentation/performance.md gives the method."""
