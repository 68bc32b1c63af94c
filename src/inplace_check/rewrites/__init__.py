"""From the facts about a fault to candidate edits. Nothing here runs the user's code."""
