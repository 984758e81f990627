"""Building blocks that know nothing about decision problems."""
