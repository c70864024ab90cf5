# Tic-tac-toe by self-play, against the present weights and a pool of earlier ones.
# It needs the extra pettingzoo. All else is as a run chooses for this game by itself.
env:
  id: classic/tictactoe-v3
multi_agent:
  opponents: [current, pool]
evaluation:
  final_episodes: 1000
