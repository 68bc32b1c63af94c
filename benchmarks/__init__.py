"""`make bench`: what watching costs, as ratios within one run."""
