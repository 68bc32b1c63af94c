"""From recorded events to conflicts and findings."""
