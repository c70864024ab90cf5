from rllib_lite.cli import main

main()
