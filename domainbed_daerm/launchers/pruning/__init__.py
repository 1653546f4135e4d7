"""Stops the hopeless draws of a sweep (`DAERM_PRUNE`), by successive halving (Jamieson and Talwalkar, 2016).

DomainBed cannot resume a job. So a draw is ranked by a *probe*: its own job with fewer `--steps`, in a folder that
no table reads. The draws that are left then run as they do in a full sweep, from the start.
"""
