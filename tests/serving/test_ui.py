"""`make ui`: `serve` through a real browser. SCREENSHOTS names a folder for the pictures."""
