"""Networks, action distributions and the policy that joins them."""
