"""An op's declaration, and the description of one call of it."""
