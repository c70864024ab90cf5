"""`FiniteVectorEnv`, whose environments run out of data, and what runs those environments."""
