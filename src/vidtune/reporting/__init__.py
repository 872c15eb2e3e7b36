"""Reads run folders, and turns them into tables, rankings and HTML reports."""
