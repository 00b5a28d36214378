"""Restart a ruined job on its surviving nodes and a spare, where `jobs.on_fault` is "replace".

1. The faulty node drains itself. It reserves the job's nodes and a spare for the job's owner, and requeues the job.
2. Once the old run has ended, the job is moved into that reservation, and Slurm starts it.
3. The running job is moved back into the reservation that it had before, or into none.
4. The faulty node takes the spare's place in the pool, and the job's reservation is deleted.

If the faulty node is lost between the reservation and the requeue, no healthy node requeues the job, and Slurm deletes
the unused reservation after `policy.spares.PATIENCE`.
"""
