"""Reading and plotting recorded gaze tables."""
