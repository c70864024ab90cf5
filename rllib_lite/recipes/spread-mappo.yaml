# MAPPO has three agents with one policy cover three landmarks.
# It needs the extra pettingzoo, and mpe2.
env:
  id: mpe/simple_spread-v4
multi_agent:
  critic: central
  opponents: none
