"""RadGraph and CheXbert, and how episodes reach them."""
