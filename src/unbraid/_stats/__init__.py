"""Statistical tools that both models use."""
