"""How a forward is changed. Nothing here knows a model or an op."""
