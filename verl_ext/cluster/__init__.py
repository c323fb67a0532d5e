"""Ray and the machines that it runs on: what they have, what fits on them, joining them and watching them."""
