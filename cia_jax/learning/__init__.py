"""Learning rewards, temperatures and dynamics from behaviour."""
