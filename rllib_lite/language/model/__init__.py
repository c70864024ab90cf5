"""The Hugging Face model itself: finding and loading it, its adapter, and its forward pass."""
