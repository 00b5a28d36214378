# shellcheck shell=bash
# Sourced by the other scripts: installs what a fresh Debian or Ubuntu machine lacks.

# --help prints the comment at the top of the script.
case ${1:-} in
-h | --help) sed -En '1d; /^#/!q; s/^# ?//p' "$0" && exit ;;
esac

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit
PATH=$PATH:/usr/sbin:/sbin
python=${PYTHON:-/usr/bin/python3}
venv=${VENV:-$PWD/.venv}

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

has() {
    command -v "$1" >/dev/null
}

# Debian starts and enables a daemon when it installs it. The simulator runs private copies instead.
install_without_services() (
    policy=/usr/sbin/policy-rc.d
    if [ ! -e $policy ]; then
        trap 'as_root rm -f $policy' EXIT
        printf '#!/bin/sh\nexit 101\n' | as_root install -m 755 /dev/stdin $policy
    fi
    status=0
    as_root apt-get update -qq
    as_root env DEBIAN_FRONTEND=noninteractive \
        apt-get install -y -qq --no-install-recommends --no-upgrade "$@" >/dev/null || status=$?
    for package in "$@"; do
        case $package in
        munge | slurmd | slurmctld) disable_service "$package" ;;
        openssh-server) disable_service ssh ;;
        prometheus | prometheus-node-exporter) disable_service "$package" ;;
        esac
    done
    exit $status
)

disable_service() {
    echo "Disabling the $1 service that came with the package"
    if [ -d /run/systemd/system ]; then
        as_root systemctl stop "$1.socket" 2>/dev/null || true # Ubuntu starts sshd from a socket
        as_root systemctl stop "$1" || true
    fi
    if [ -e "/etc/init.d/$1" ]; then as_root update-rc.d "$1" disable >/dev/null 2>&1 || true; fi
    as_root rm -f "/etc/systemd/system/multi-user.target.wants/$1.service" \
        "/etc/systemd/system/sockets.target.wants/$1.socket" "/etc/systemd/system/$1.service.requires/$1.socket" \
        "/etc/runit/runsvdir/default/$1"
}

install_missing() {
    [ $# != 0 ] || return 0
    if ! has apt-get; then
        echo "This is not Debian or Ubuntu. Install your system's versions of these, then run this again: $*" >&2
        exit 1
    fi
    echo "Installing with apt: $*"
    install_without_services "$@"
}

# $1: "for-tests" for what only the tests need too, or nothing.
install_system_packages() {
    local missing=()
    has munged || missing+=(munge)
    has slurmctld || missing+=(slurmctld)
    has slurmd || missing+=(slurmd)
    has scontrol || missing+=(slurm-client)
    has cc || missing+=(gcc)
    [ -e /usr/include/stdio.h ] || missing+=(libc6-dev)
    has nsenter || missing+=(util-linux)
    has mount || missing+=(mount)
    if [ "${1:-}" = for-tests ]; then
        has git || missing+=(git)
        has chromium || missing+=(chromium)
        has prometheus || missing+=(prometheus)
        has prometheus-node-exporter || missing+=(prometheus-node-exporter)
        has sshd || missing+=(openssh-server)
        has visudo || missing+=(sudo)
        has ssh || missing+=(openssh-client)
    fi
    "$python" -c 'import ensurepip' 2>/dev/null || missing+=(python3 python3-venv)
    install_missing "${missing[@]}"
}

install_vm_packages() {
    local missing=()
    has qemu-system-x86_64 || missing+=(qemu-system-x86)
    has mmdebstrap || missing+=(mmdebstrap debian-archive-keyring)
    has mkfs.ext4 || missing+=(e2fsprogs)
    has unshare || missing+=(util-linux)
    has mount || missing+=(mount)
    "$python" -c 'import ensurepip' 2>/dev/null || missing+=(python3 python3-venv)
    install_missing "${missing[@]}"
}

# $1: the extras to install, such as "[dev]", or nothing.
install_python_packages() {
    local stamp=$venv/installed${1//[^a-z]/-} wanted
    wanted=$(pwd && cat pyproject.toml requirements.lock | cksum)
    [ "$(cat "$stamp" 2>/dev/null)" = "$wanted" ] && return
    echo "Installing into $venv: slurm_gpuhealth$1, with the versions in requirements.lock"
    "$python" -m venv "$venv"
    "$venv/bin/python" -m pip install -q -c requirements.lock hatchling editables
    "$venv/bin/python" -m pip install -q -c requirements.lock --no-build-isolation -e ".$1"
    # setuptools' hook slows each of the many thousands of Pythons that the tests start, and nothing here uses distutils.
    rm -f "$venv"/lib/python*/site-packages/distutils-precedence.pth
    echo "$wanted" >"$stamp"
}

# The tests run the load probe on the CPU. torch is not in requirements.lock: what it needs depends on its build.
install_torch() {
    local version=2.13.0
    compgen -G "$venv/lib/python*/site-packages/torch-${version}[+.]*dist-info" >/dev/null && return
    echo "Installing into $venv: torch $version"
    "$venv/bin/python" -m pip install -q -c requirements.lock --no-compile "torch==$version" numpy
    rm -f "$venv"/lib/python*/site-packages/distutils-precedence.pth
    # Compile only the part that the tests use.
    PYTHONDONTWRITEBYTECODE='' "$venv/bin/python" -c 'import torch._dynamo, torch.distributed.run, torch.nn.parallel, torch.optim'
}

# pytest rewrites the tests and all of Hypothesis as it imports them. Saving the result spares each worker that work.
# A mistake in a test or in the arguments is left for the real run to report.
compile_tests() {
    PYTHONDONTWRITEBYTECODE='' "$venv/bin/python" -m pytest -p no:cacheprovider --collect-only "$@" >/dev/null 2>&1 || true
}

# Device cgroups and jobs of other users need root. Compiling first keeps root's files out of the tree.
run_pytest() {
    "$venv/bin/python" -m compileall -q slurm_gpuhealth
    compile_tests "$@"
    as_root env CI="${CI:-}" PYTHONDONTWRITEBYTECODE=1 GPUHC_TEST_SLURM="${GPUHC_TEST_SLURM:-}" \
        GPUHC_TEST_PYSLURM="${GPUHC_TEST_PYSLURM:-}" GPUHC_TEST_CLIENT="${GPUHC_TEST_CLIENT:-}" \
        GPUHC_TEST_VM="${GPUHC_TEST_VM:-}" \
        "$venv/bin/python" -m pytest -p no:cacheprovider -n 6 --maxschedchunk 1 "$@"
}
