"""The guard of LLaMA-Factory's trainers. The command that starts it is in `cli.llamafactory`."""
