"""The subcommands of `shardkv`."""
