"""What a plan does: marginals, returns and sampled episodes."""
