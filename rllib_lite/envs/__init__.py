"""Making environments and stepping many of them side by side."""
