"""Report generation: the policy writes the findings, thinking and impression for a chest X-ray study."""
