# shellcheck shell=bash
# What the demo, the tests and the lab all need. Everything they make goes under the target directory.

set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
venv=$target/venv
export AENV_ASSETS=${AENV_ASSETS:-$target/assets}
export PATH=$PATH:$HOME/.cargo/bin:/usr/sbin:/sbin

say() { printf '\n== %s\n' "$*" >&2; }

as_root() {
    if ((EUID == 0)); then "$@"; else sudo --preserve-env env "PATH=$PATH" "$@"; fi
}

# Runs a command as root with only loopback, since E2B's SDKs default to a public host.
offline() {
    as_root env -u http_proxy -u https_proxy -u all_proxy -u HTTP_PROXY -u HTTPS_PROXY -u ALL_PROXY \
        unshare --net sh -c 'ip link set lo up && exec "$@"' sh "$@"
}

need_packages() {
    local package missing=()
    for package; do
        dpkg-query --show --showformat '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    say "Installing ${missing[*]}"
    as_root apt-get update -qq
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# Unpacks the packages $2… under the target's directory $1. Installing them would start services on this machine.
need_unpacked() {
    [[ ! -e $target/$1/complete ]] || return 0
    mkdir -p "$target/$1"
    as_root apt-get update -qq
    (
        cd "$target/$1"
        apt-get download -qq "${@:2}"
        for package in *.deb; do dpkg-deb --fsys-tarfile "$package" | tar -x --transform 's,^\./\(s\?bin\|lib\)/,./usr/\1/,S'; done
        touch complete
    )
}

# Prints the distribution's own lines of apt's sources.
distribution_sources() {
    # shellcheck disable=SC2016 # apt expands these.
    apt-get indextargets --format '$(ORIGIN) deb $(REPO_URI) $(RELEASE) $(COMPONENT)' 'Created-By: Packages' |
        sed -En 's/^(Debian|Ubuntu) (deb .* (main|universe))$/\2/p' | sort -u
}

# Like need_unpacked, for programs that are too old in Debian 12. That release takes Debian 13's packages.
unpack_newer() {
    local to=$target/$1 apt=() package
    mkdir -p "$to/lists/partial"
    as_root apt-get update -qq
    if [[ -z $(apt-cache madison docker-buildx) ]]; then
        distribution_sources | sed -n 's/ bookworm main$/ trixie main/p' >"$to/sources.list"
        apt=(-o "Dir::Etc::SourceList=$to/sources.list" -o Dir::Etc::SourceParts=/dev/null
            -o "Dir::State::Lists=$to/lists" -o "Dir::Cache=$to")
        apt-get "${apt[@]}" update -qq
    fi
    (
        cd "$to" || exit
        # Ubuntu has no docker-cli: its docker.io includes that.
        for package in "${@:2}"; do
            [[ $package == docker-cli && -z $(apt-cache "${apt[@]}" madison docker-cli) ]] ||
                apt-get "${apt[@]}" download -qq "$package" || exit
        done
        for package in *.deb; do dpkg-deb --extract "$package" . || exit; done
        rm -r ./*.deb lists
    )
}

# The distribution's PgBouncer, and one that keeps track of prepared statements. That one brings its own C library.
need_pgbouncers() {
    need_packages libevent-2.1-7 libc-ares2
    need_unpacked pgbouncer pgbouncer
    [[ -e $target/newer-pgbouncer/complete ]] || {
        unpack_newer newer-pgbouncer pgbouncer libc6 libssl3t64 libevent-2.1-7t64 libcares2
        # Its process gets the name of this link.
        ln -sf usr/lib/x86_64-linux-gnu/ld-linux-x86-64.so.2 "$target/newer-pgbouncer/pgbouncer"
        touch "$target/newer-pgbouncer/complete"
    }
}

need_python() {
    need_packages python3-venv
    [[ -x $venv/bin/pip ]] || /usr/bin/python3 -m venv "$venv"
    "$venv/bin/pip" install --quiet --disable-pip-version-check --requirement "$1"
}

# Installs the packages $3… from conda-forge under the target's directory $1, unless that has the program $2.
need_conda() {
    [[ -x $target/$1/bin/$2 ]] ||
        MAMBA_ROOT_PREFIX=$target/mamba micromamba create --yes --quiet --prefix "$target/$1" \
            --override-channels --channel conda-forge "${@:3}"
}

# Runs a command with the URL of a new PostgreSQL in AENV_TEST_POSTGRES. It has room for a simulated cluster.
with_postgres() {
    need_packages postgresql >&2
    local directory server status=0
    directory=$(mktemp -d)
    scripts/postgres "$directory" -c max_connections=2000 -c log_min_messages=fatal &
    server=$!
    until pg_isready --quiet --host "$directory" --username aenv --dbname postgres; do kill -0 $server && sleep 0.1 || return; done
    AENV_TEST_POSTGRES=postgres://aenv@${directory//\//%2F} "$@" || status=$?
    kill -QUIT $server && wait $server
    rm -rf "$directory"
    return $status
}

need_compiler() { need_packages gcc libc6-dev ca-certificates iproute2; }

# Builds the binary in the profile $1, "release" or "debug", and names it in $aenv.
# The unit tests simulate tokio's clock. A build without that feature would share none of tokio's dependants with them.
like_tests=(--locked --workspace --features tokio/test-util)

build() {
    need_compiler
    say "Building aenv"
    # Tests and clippy see the whole workspace. Building the same lets them reuse what this compiles.
    if [[ $1 == release ]]; then cargo build --locked --release; else cargo build "${like_tests[@]}"; fi
    aenv=$target/$1/aenv
}

need_base_image() {
    [[ $target/base.tar -nt crates/client/src/base.rs ]] || as_root "$aenv" template base --save "$target/base.tar"
}

# What every end-to-end test counts on.
need_suite() {
    need_packages qemu-system-x86 busybox-static umoci skopeo openssl zstd dnsmasq-base iptables haproxy postgresql git microsocks
    need_unpacked registry docker-registry
    need_pgbouncers
    need_python tests/requirements.txt
    build debug
    cargo rustc --release --locked --package aenv-probe --target-dir "$target/probe" -- -C target-feature=+crt-static -C strip=symbols
    as_root "$aenv" setup
    need_base_image
}
