"""Networks of IPoIB nodes in a guest."""
