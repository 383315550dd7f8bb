"""Starting or joining Ray, and a cluster's nodes, autoscaler and jobs."""
