"""Labelled images: readers, checks, shards, the node cache and object storage."""
