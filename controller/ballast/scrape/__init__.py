"""The controller pods' metrics: fetching a page, reading it, and smoothing its figures."""
