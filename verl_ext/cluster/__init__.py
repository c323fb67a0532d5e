"""Starting Ray, surveying its nodes, restarting dead servers, and fitting a run into GPU memory."""
