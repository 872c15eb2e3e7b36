"""Makes `python -m vidtune` the same as the `vidtune` command."""

from vidtune.cli import main

main()
