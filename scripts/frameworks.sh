# shellcheck shell=bash disable=SC2154 # $target comes from common.sh, which is sourced first.

# Makes the environment $target/frameworks/$1, with Python $2 or later and the lists of requirements $3…. If there is no such
# Python, leaves the reason in `missing` there.
need_environment() {
    local to=$target/frameworks/$1 lists=("${@:3}")
    if cat "${lists[@]}" | cmp -s - "$to/installed"; then return 0; fi
    say "Installing ${lists[*]}"
    rm -rf "$to"
    if python3 -c "import sys; sys.exit(sys.version_info < (${2//./,}))"; then
        need_packages python3-venv
        python3 -m venv "$to"
    elif command -v micromamba >/dev/null; then
        MAMBA_ROOT_PREFIX=$target/mamba micromamba create --yes --quiet --prefix "$to" \
            --override-channels --channel conda-forge "python~=$2" pip
    else
        mkdir "$to"
        echo "PATH has neither Python $2 or later, nor micromamba to install it" >"$to/missing"
        say "${lists[*]}: SKIPPED, because $(<"$to/missing")"
        return 0
    fi
    "$to/bin/python" -m pip install --quiet --disable-pip-version-check --root-user-action=ignore \
        "${lists[@]/#/--requirement=}"
    # The lists are copied only after their install, so that an interrupted one is done again.
    cat "${lists[@]}" >"$to/installed"
}

# verifiers' agent installs these inside the sandbox, whose Python is the distribution's. The test serves them.
need_agent_wheels() {
    local to=$target/frameworks/agent-wheels list=examples/verifiers/sandbox-requirements.txt
    if cmp -s $list "$to/downloaded"; then return 0; fi
    rm -rf "$to"
    "$venv/bin/pip" download --quiet --disable-pip-version-check --only-binary :all: --dest "$to" --requirement $list
    cp $list "$to/downloaded"
}

# Installs the examples' frameworks under $target/frameworks, with the image and the packages that their tests serve. If they
# cannot be had, leaves the reason in `missing` there, and the tests skip with it.
need_frameworks() {
    local to=$target/frameworks
    mkdir -p "$to"
    rm -f "$to/missing"

    # The pins of these two conflict with each other's and with those of the rest.
    need_environment verifiers 3.12.0 examples/verifiers/requirements.txt
    need_environment nemo-gym 3.13.14 examples/nemo-gym/requirements.txt
    need_environment python 3.12.0 examples/{harbor,inspect,mini-swe-agent,swe-bench,swe-rex}/requirements.txt
    if [[ -e $to/python/missing ]]; then
        cp "$to/python/missing" "$to/missing"
        return 0
    fi
    need_agent_wheels
    # Inspect checks Compose's version, which conda-forge's build does not tell.
    [[ -x $target/dockerd/usr/libexec/docker/cli-plugins/docker-compose ]] || unpack_newer dockerd docker-compose

    # SWE-ReX also runs inside the container, whose Python is the distribution's.
    [[ $to/swe-rex -nt examples/swe-rex/requirements.txt ]] ||
        "$venv/bin/pip" install --quiet --disable-pip-version-check --upgrade --target "$to/swe-rex" \
            --requirement examples/swe-rex/requirements.txt

    need_packages mmdebstrap debian-archive-keyring apt-utils sqop
    [[ $to/plain.tar -nt scripts/frameworks.sh ]] || make_plain_image "$to"
}

# Debian 13, the first with Compose as a plugin, laid out as Ubuntu's image is: no `user`, no sudo, UID 1000 taken, and
# no service started by its package. The packages of sudo and Docker go beside it, for guests to install.
make_plain_image() {
    say "Building an image for Harbor and Inspect"
    as_root rm -rf "$1/packages"
    mkdir "$1/packages"
    # shellcheck disable=SC2016 # mmdebstrap gives each hook the new root as $1.
    as_root mmdebstrap --quiet --variant=minbase --include=ca-certificates,curl,gnupg,procps \
        --dpkgopt='path-exclude=/usr/share/'{doc,man,locale}'/*' \
        --customize-hook='chroot "$1" useradd --create-home --uid 1000 ubuntu' \
        --customize-hook='APT_CONFIG=$MMDEBSTRAP_APT_CONFIG apt-get clean' \
        --customize-hook='APT_CONFIG=$MMDEBSTRAP_APT_CONFIG apt-get install --yes -qq --download-only \
            sudo docker.io docker-cli docker-compose' \
        --customize-hook="sync-out /var/cache/apt/archives ${1@Q}/packages" \
        --customize-hook='rm "$1"/etc/hostname "$1"/etc/resolv.conf' \
        trixie "$1/unfinished.tar"
    mv -f "$1/unfinished.tar" "$1/plain.tar"
}
