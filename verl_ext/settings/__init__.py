"""MedRL's typed config sections, and the back ends' capabilities. Nothing here imports veRL."""
