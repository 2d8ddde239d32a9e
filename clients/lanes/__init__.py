"""Small clients trained side by side, each in a lane of one batched computation."""
