pytest_plugins = ["rllib_lite.testing"]
