"""Keep a busy node in service with one bad GPU withheld. It is off unless `isolation.gpus` is set.

Slurm cannot drain one GPU, and a job cannot ask for a particular one. So `withhold` submits a placeholder job for each
free GPU, resumes the node, and keeps only the placeholder that got the bad GPU. `policy.isolation` has the steps.
"""
