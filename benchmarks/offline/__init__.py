"""Tools that prepare a run on a GPU host without network."""
