"""The `medrl` command: `app.py` declares the subcommands, and imports the module of each only when it runs."""
