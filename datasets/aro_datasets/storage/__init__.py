"""Stores on disk and on S3, the node cache, and commands' output folders."""
