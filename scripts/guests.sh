# shellcheck shell=bash
# Images that only some tests need. It comes after common.sh.
# shellcheck disable=SC2154

# Like `base`, with the distribution's Docker engine, in the form of `docker save`.
need_docker_image() {
    [[ ! $target/docker.tar -nt scripts/guests.sh ]] || return 0
    need_packages mmdebstrap
    say "Building an image with a Docker engine"
    local work release
    work=$(mktemp -d -p "$target")
    # shellcheck source=/dev/null
    release=$(source /etc/os-release && echo "${UBUNTU_CODENAME:-$VERSION_CODENAME}")
    as_root apt-get update -qq
    # shellcheck disable=SC2016 # apt and mmdebstrap expand these.
    apt-get indextargets --format '$(ORIGIN) deb $(REPO_URI) $(RELEASE) $(COMPONENT)' 'Created-By: Packages' |
        sed -En 's/^(Debian|Ubuntu) (deb .* (main|universe))$/\2/p' | sort -u |
        as_root mmdebstrap --quiet --variant=minbase --keyring=/usr/share/keyrings \
            --include='ca-certificates,curl,docker.io,iproute2,kmod,procps,sudo,?exact-name(docker-cli)' \
            --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/man/*' \
            --customize-hook='chroot "$1" useradd --create-home --shell /bin/bash --groups docker user' \
            --customize-hook='echo "user ALL=(ALL:ALL) NOPASSWD: ALL" >"$1/etc/sudoers.d/user"' \
            --customize-hook='rm -f "$1/etc/hostname" "$1/etc/resolv.conf"' \
            "$release" "$work/layer.tar" -
    printf '{"os":"linux","architecture":"amd64","config":{"User":"user"},"rootfs":{"type":"layers","diff_ids":["sha256:%s"]}}' \
        "$(sha256sum "$work/layer.tar" | cut -d' ' -f1)" >"$work/config.json"
    echo '[{"Config":"config.json","RepoTags":["docker:latest"],"Layers":["layer.tar"]}]' >"$work/manifest.json"
    tar --create --directory "$work" --file "$work/image.tar" manifest.json config.json layer.tar
    mv "$work/image.tar" "$target/docker.tar"
    rm -rf "$work"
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
