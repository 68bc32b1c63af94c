"""From a running frame to the user's cell or file, and the span in it."""
