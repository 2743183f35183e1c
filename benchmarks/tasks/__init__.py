"""Small tasks, checked by code, on a real model: through Workshed, and through a plain loop with a bare shell."""
