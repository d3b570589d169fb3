"""The stages that look at each cluster by itself."""
