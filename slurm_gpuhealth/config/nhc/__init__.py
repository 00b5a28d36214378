"""Convert an nhc.conf, the config of LBNL Node Health Check 1.4.

The rules follow NHC's source, and are tested on files written for the purpose, not on a site's.
"""
