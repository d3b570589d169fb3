"""`ballast sidecar`: it shows a controller pod the other pods' Applications as skipped."""
