"""This package holds MedRL's typed config sections and the back ends' capabilities. It imports no veRL."""
