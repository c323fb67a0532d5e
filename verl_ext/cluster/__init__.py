"""This package starts Ray, surveys and watches its nodes, restarts dead servers, and fits a run into GPU memory."""
