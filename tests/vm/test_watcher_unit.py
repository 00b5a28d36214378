"""The watcher's systemd unit, as the package ships it."""

import pytest

pytestmark = pytest.mark.timeout(1800)


def test_a_state_dir_that_the_unit_cannot_write_is_explained_and_the_advice_works(node):
    node.run("systemctl stop gpuhc-watch && mkdir -p -m 700 /srv/gpuhc")
    node.edit_config("dry_run = true", 'dry_run = true\nstate_dir = "/srv/gpuhc"')
    assert node.attempt("systemctl start gpuhc-watch").code != 0
    assert "ReadWritePaths=" in node.wait("journalctl -u gpuhc-watch -o cat | grep /srv/gpuhc")

    node.run("mkdir /etc/systemd/system/gpuhc-watch.service.d")
    node.write("/etc/systemd/system/gpuhc-watch.service.d/site.conf", "[Service]\nReadWritePaths=/srv/gpuhc\n")
    node.run("systemctl daemon-reload && systemctl restart gpuhc-watch")
    node.wait("grep 'gpu01 watch: info: watching' /srv/gpuhc/gpuhc.log")
