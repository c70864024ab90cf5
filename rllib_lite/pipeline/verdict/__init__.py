"""Whether a run worked: its policy against others on the same episodes, and if not, why not."""
