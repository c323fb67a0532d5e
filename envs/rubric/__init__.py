"""Rubrics: the policy replies to a conversation, and a judge grades the reply by a list of criteria."""
