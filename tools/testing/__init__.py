"""The tests, and the harness that runs them; see Documentation/testing.md."""
