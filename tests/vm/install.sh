#!/usr/bin/env bash
# Makes a copy of the base system into a GPU node: its configuration, the simulator's stand-ins and gpuhc's package.
# scripts/test-vm runs it as root, in namespaces of its own. Usage: install.sh ROOT PACKAGE
set -euo pipefail
umask 022
root=$1 package=$2
here=$(dirname "$(realpath "$0")")
machine=/var/lib/sim/gpu01
# The stand-ins have their own copy of the code, so they outlive an upgrade or a removal of the package.
site=/usr/lib/python3/dist-packages

in_root() {
    chroot "$root" env -i PATH=/usr/local/bin:/usr/sbin:/usr/bin LANG=C.UTF-8 "$@"
}

install_stand_ins() {
    local sim=$site/slurm_gpuhealth/sim
    tar -c -C "$here/../.." --exclude=__pycache__ slurm_gpuhealth | tar -x -C "$root$site" --no-same-owner --no-same-permissions
    in_root python3 -m compileall -q $site/slurm_gpuhealth
    cp "$here/nvml_for_slurm.c" "$root$sim"
    mkdir "$root/opt/nvidia"
    in_root gcc-14 -O1 -shared -fPIC -Wl,-soname,libnvidia-ml.so.1 -o /opt/nvidia/libnvidia-ml.so.1 $sim/nvml_for_slurm.c
    in_root gcc-14 -shared -fPIC -Wl,-soname,libcuda.so.1 -o /opt/nvidia/libcuda.so.1 $sim/cuda.c
    ln -s libnvidia-ml.so.1 "$root/opt/nvidia/libnvidia-ml.so" # the name by which Slurm loads it
    ln -s ../lib/vm/hardware.py "$root/usr/local/bin/hardware"
    in_root hardware build /opt/nvidia
    echo $machine/lib >"$root/etc/ld.so.conf.d/nvidia.conf"
    in_root ldconfig
    install -D -m 644 -t "$root/usr/share/datacenter-gpu-manager-4/bindings/python3" "$root$machine"/bindings/*.py
    for tool in dcgmi nvidia-smi; do
        # Not a link, since a stand-in finds its machine by its own path.
        printf '#!/bin/sh\nexec %s "$@"\n' $machine/bin/$tool | install /dev/stdin "$root/usr/bin/$tool"
    done
}

install_gpuhc() {
    cp "$package" "$root/opt/installed.deb"
    in_root dpkg --install /opt/installed.deb
    in_root gpuhc setup
}

# Under emulation each unit costs up to a second of every boot, so those that no test needs are left out.
choose_services() {
    rm -f "$root"/etc/systemd/system/*.target.wants/* "$root"/usr/lib/systemd/system-generators/*
    in_root systemctl enable test-agent hardware nvidia-persistenced site-monitor munge slurmctld slurmd gpuhc-watch
    in_root systemctl mask getty-static.service kmod-static-nodes.service modprobe@.service \
        dev-{hugepages,mqueue}.mount sys-kernel-{config,debug,tracing}.mount sys-fs-fuse-connections.mount \
        proc-sys-fs-binfmt_misc.automount systemd-tmpfiles-clean.timer systemd-tmpfiles-setup-dev{,-early}.service \
        systemd-{binfmt,logind,random-seed,remount-fs,sysctl,user-sessions}.service
    # Otherwise systemd takes this for a first boot, enables every unit, and rebuilds its caches.
    in_root systemd-machine-id-setup
    touch "$root"/{etc,var}/.updated
}

mount -t proc proc "$root/proc"
cp -rT "$here/root" "$root"
mkdir -p "$root/var/lib/site" "$root$site"
install_stand_ins
install_gpuhc
choose_services
