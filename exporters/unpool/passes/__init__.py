"""Graph rewrites: `convert` finds our operators, `optimize` fuses them, `portable` removes them."""
