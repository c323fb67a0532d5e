"""Question answering: the policy answers a question that has one right answer, with or without images."""
