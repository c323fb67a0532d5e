"""Consultation: a doctor questions a simulated patient, then gives a diagnosis and a recommendation."""
