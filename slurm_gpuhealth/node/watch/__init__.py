"""`gpuhc watch`: the optional resident process.

It follows the kernel log and polls the GPUs and ports, so that a fault drains the node at once and not at the next
hook. It shares the hooks' log cursor, so no line is handled twice. It lets go of the GPUs for a reset or a pause.
"""
