"""What happens in an episode. Environments see text, never tokens, and import no torch, Ray or veRL."""
