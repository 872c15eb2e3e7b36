"""Reads run folders and presents them as tables, rankings and HTML. Nothing in this package imports torch.

`reading` turns each folder into a `RunSummary`, and `ranking` compares those by held-out loss. `page` writes the HTML
report, with the curves that `charts` lays out. `notebook` shows a run live in Jupyter, and `preview` draws a sample
video in the terminal.
"""
