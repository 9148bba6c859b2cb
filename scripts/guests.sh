# shellcheck shell=bash
# Images that only some tests need. It comes after common.sh.
# shellcheck disable=SC2154

# Makes $target/$1.tar of the distribution's packages, in the form of `docker save`.
# $2 is the image's configuration, and the other arguments are mmdebstrap's.
need_image() {
    [[ ! $target/$1.tar -nt scripts/guests.sh ]] || return 0
    need_packages mmdebstrap
    say "Building the image $1"
    local work release
    work=$(mktemp -d -p "$target")
    # shellcheck source=/dev/null
    release=$(source /etc/os-release && echo "${UBUNTU_CODENAME:-$VERSION_CODENAME}")
    as_root apt-get update -qq
    # shellcheck disable=SC2016 # mmdebstrap expands these.
    distribution_sources |
        as_root mmdebstrap --quiet --variant=minbase --keyring=/usr/share/keyrings "${@:3}" \
            --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/man/*' \
            --dpkgopt='path-exclude=/usr/share/locale/*' \
            --customize-hook='rm -f "$1/etc/hostname" "$1/etc/resolv.conf"' \
            "$release" "$work/layer.tar" -
    printf '{"os":"linux","architecture":"amd64","config":%s,"rootfs":{"type":"layers","diff_ids":["sha256:%s"]}}' \
        "$2" "$(sha256sum "$work/layer.tar" | cut -d' ' -f1)" >"$work/config.json"
    printf '[{"Config":"config.json","RepoTags":["%s:latest"],"Layers":["layer.tar"]}]' "$1" >"$work/manifest.json"
    tar --create --directory "$work" --file "$work/image.tar" manifest.json config.json layer.tar
    mv "$work/image.tar" "$target/$1.tar"
    rm -rf "$work"
}

# Like `base`, with the distribution's Docker engine.
need_docker_image() {
    # shellcheck disable=SC2016 # mmdebstrap expands these.
    need_image docker '{"User":"user"}' \
        --include='ca-certificates,curl,docker.io,iproute2,kmod,procps,sudo,?exact-name(docker-cli)' \
        --customize-hook='chroot "$1" useradd --create-home --shell /bin/bash --groups docker user' \
        --customize-hook='echo "user ALL=(ALL:ALL) NOPASSWD: ALL" >"$1/etc/sudoers.d/user"'
}

# What training tasks are built on. Like most public images, it has neither sudo nor an account with the ID 1000.
need_task_image() {
    need_image tasks '{"Env":["PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"],"Cmd":["bash"]}' \
        --include=curl,git,iproute2,iptables,libc6-dev,make,nginx-light,patch,procps,python3-pytest,python3-venv,sqlite3,tcc,ufw
}

need_science_image() { need_image science '{}' --include=python3-numpy,python3-pytest; }

# The engine that the suite compares aenv with.
need_docker_engine() {
    local to=$target/dockerd
    [[ ! -e $to/complete ]] || return 0
    say "Downloading a Docker engine"
    as_root rm -rf "$to"
    mkdir -p "$to"
    as_root apt-get update -qq
    (cd "$to" && apt-get download -qq runc tini) &&
        unpack_newer dockerd docker.io docker-cli docker-buildx containerd &&
        touch "$to/complete"
}

# What benches/peers.py compares aenv with.
need_peers() {
    need_packages criu iptables
    need_docker_engine
    [[ -x $target/dockerd/usr/bin/runsc ]] || unpack_newer dockerd runsc
}

# What building the code interpreter on `base` downloads, for a test to serve.
need_interpreter_packages() {
    local to=$target/interpreter list=templates/code-interpreter/requirements.txt
    # The list is copied last, so that an interrupted download is done again.
    if cmp -s $list "$to/downloaded"; then return 0; fi
    need_packages apt-utils
    say "Downloading the code interpreter's packages"
    as_root rm -rf "$to"
    mkdir -p "$to"/{wheels,packages/partial}
    "$venv/bin/pip" download --quiet --disable-pip-version-check --only-binary :all: --dest "$to/wheels" --requirement $list
    tar --extract --to-stdout --file "$target/base.tar" layer.tar | tar --extract --to-stdout ./var/lib/dpkg/status >"$to/status"
    as_root apt-get update -qq
    as_root apt-get install --yes -qq --download-only --no-install-recommends -o "Dir::State::status=$to/status" \
        -o "Dir::Cache::archives=$to/packages" python3-venv
    cp $list "$to/downloaded"
}
