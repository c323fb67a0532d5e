"""Grounding: the policy is given an image and a phrase, and answers with bounding boxes."""
