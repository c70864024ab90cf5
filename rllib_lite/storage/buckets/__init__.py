"""Talking to an S3 bucket: its addresses, its requests and its credentials."""
