"""Notice that a job has stalled, have one of its nodes examine it, and act on the result.

Each node's watcher sees only its own GPUs. A node that sees them wait claims the job, asks the job's other nodes twice
what it does there, and only then runs `gpuhc hang`. Nothing contacts the job before that, because NCCL's diagnostic
port has crashed healthy jobs. A stall never drains a node, since a job can forge what it says about itself.

Heterogeneous jobs, jobs on MIG instances and jobs that share a GPU are not examined. A node examines one job at a time.
"""
