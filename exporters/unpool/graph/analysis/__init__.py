"""Old names, kept until passes/optimize uses `unpool.graph.shapes`."""
