"""Tune GPU and CPU kernels with every rank of a job."""
