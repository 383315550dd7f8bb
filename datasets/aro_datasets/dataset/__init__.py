"""A dataset in each of its forms: checked and split at its source, as shards, and decoded."""
