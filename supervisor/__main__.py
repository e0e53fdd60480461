from shardkv_supervisor.cli import main

main()
