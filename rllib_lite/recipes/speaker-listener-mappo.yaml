# MAPPO teaches a speaker and a listener a language. It needs the extra pettingzoo, and mpe2.
env:
  id: mpe/simple_speaker_listener-v4
multi_agent:
  critic: central
  opponents: none
evaluation:
  final_episodes: 300
