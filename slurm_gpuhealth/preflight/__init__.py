"""`gpuhc preflight`: a user tests the nodes of their own allocation, in job steps and without root.

It drains nothing, because a user could forge its results. A node that it names only earns a rationed test.
"""
