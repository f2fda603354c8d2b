from support.graphs import with_graphs  # noqa: F401
