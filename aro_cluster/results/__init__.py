"""What is derived from a journal: the status, the conclusion, the tables and the export."""
