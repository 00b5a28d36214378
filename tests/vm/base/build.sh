#!/usr/bin/env bash
# Installs the part of the guest that does not depend on gpuhc: Debian, Slurm and the stand-in kernel modules.
# scripts/test-vm runs it as root, and keeps the result until a file in this folder changes.
# Usage: build.sh smoke|full ROOT MIRROR
set -euo pipefail
kind=$1 root=$2 mirror=$3
here=$(dirname "$(realpath "$0")")

packages=linux-image-cloud-amd64,linux-headers-cloud-amd64,tiny-initramfs,kmod,systemd,systemd-sysv,dbus,procps,iproute2
packages+=,munge,slurmctld,slurmd,slurm-client,python3,make,libc6-dev
sources=("deb $mirror trixie main contrib")
# These are only unpacked. The plugin would bring NVIDIA's driver with it.
downloads=slurm-wlm-nvml-plugin
if [ "$kind" = full ]; then
    packages+=,slurmdbd,mariadb-server
    # With trixie's libmariadb3 11.8.9, slurmdbd dies at its first query (error 5027).
    sources+=("deb $mirror bookworm main")
    downloads+=" libmariadb3/bookworm"
fi

excluded=()
for path in '/usr/share/doc/*' '/usr/share/locale/*' '/usr/share/man/*/*' '/usr/lib/modules/*/kernel/net/*'; do
    excluded+=("--dpkgopt=path-exclude=$path")
done
# A mirror may be a snapshot, whose index has expired. Signatures are still checked.
mmdebstrap --variant=essential --include="$packages" --aptopt='Acquire::Check-Valid-Until "false"' \
    --aptopt='APT::Default-Release "trixie"' --dpkgopt=force-unsafe-io "${excluded[@]}" \
    --customize-hook="cd \"\$1/opt\" && APT_CONFIG=\$MMDEBSTRAP_APT_CONFIG apt-get download $downloads" \
    trixie "$root" "${sources[@]}"

dpkg-deb --fsys-tarfile "$root"/opt/slurm-wlm-nvml-plugin_*.deb | tar -x -C "$root" --wildcards '*/gpu_nvml.so'
if [ "$kind" = full ]; then dpkg-deb -x "$root"/opt/libmariadb3_*.deb "$root/opt/libmariadb"; fi
rm "$root"/opt/*.deb

mkdir "$root/usr/src/fakegpu"
cp "$here"/*.c "$root/usr/src/fakegpu"
echo 'obj-m := fakegpu.o nvidia-drm.o' >"$root/usr/src/fakegpu/Kbuild"
kernel=$(ls "$root/usr/lib/modules")
in_root() { chroot "$root" env -i PATH=/usr/sbin:/usr/bin "$@"; }
in_root make -j2 -C "/usr/lib/modules/$kernel/build" M=/usr/src/fakegpu modules
install -D -m 644 -t "$root/usr/lib/modules/$kernel/extra" "$root"/usr/src/fakegpu/*.ko
in_root depmod "$kernel"
in_root mktirfs -o /boot/initrd -m no -M no --include-modules=virtio_pci,virtio_blk,ext4 "$kernel"
mv "$root/boot/vmlinuz-$kernel" "$root/boot/vmlinuz"
rm -r "$root"/usr/src/* # thousands of files, which each run would copy
