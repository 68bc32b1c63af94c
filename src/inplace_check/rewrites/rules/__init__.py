"""One rewrite rule per file. Its docstring and examples are its page in the manual, and its tests."""
