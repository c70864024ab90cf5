"""Updating the policies of several agents: PPO for each, with its own critic or a central one."""
