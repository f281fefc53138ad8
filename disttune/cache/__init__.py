"""Keys, tactic encoding and the cache file. Nothing here imports torch."""
