"""The policy replies to a conversation, and a judge grades the reply against a rubric."""
