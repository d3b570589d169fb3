"""Pure functions that render a report or a plan for its readers.

The operator's ConfigMaps, status, gauges and DNS zone and the commands' tables all come from one
`Report`, so they cannot contradict each other.
"""
