"""Readers, each of which turns one format's files into a `Listing`. Checking and counting are shared."""
