"""Tests in scheduling gaps: with `sweep.mode = "job"`, the sweep and tests of suspects run as jobs.

They have the lowest priority, and a user's job preempts them, so no healthy node is drained. `policy.gaps` has the
stages of such a job, and the choice of a test.
"""
