"""A run directory in an S3 bucket.

`storage` implements `Storage` with the help of `lease` (one owner at a time), `tail` (appending to
the journal), `mirror` (files that grow) and `cache` (local copies). docs/architecture.md says why
conditional writes make this safe.
"""
