"""Checked traffic on the debug kernel, while everything about the interfaces changes."""
