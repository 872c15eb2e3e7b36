"""Reads run folders and presents them as tables, figures and HTML. Nothing in this package imports torch.

`reading` turns each folder into a `RunSummary`, `seeds` groups those that differ only in their seed, and `ranking`
compares the groups by held-out loss and says what to distrust, such as a winner that `collapse` finds at fault.

`curves`, `gallery` and `strips` choose what to show. `page` writes it as HTML, with the SVG that `charts` lays out.
For a paper, `tables` writes CSV and LaTeX, and `figures` draws with matplotlib. `report` is the public class over all
of these. `notebook` shows a run live in Jupyter, and `preview` draws a sample video in the terminal.
"""
