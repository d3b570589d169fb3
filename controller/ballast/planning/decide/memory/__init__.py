"""What each cluster adds to its pod, and what follows for the plan."""
