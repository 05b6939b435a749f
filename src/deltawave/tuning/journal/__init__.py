"""The benchmark of decode with a journal, and of speculative verification."""
